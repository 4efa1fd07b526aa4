// Which part of a projection a block has. With so little to do, each instruction's latency counts,
// so the host prepares every division.
#pragma once

#include "common/divisor.h"
#include "common/warp.cuh"
#include "kernels/decode/projection.h"

namespace tileformer::decode {

struct ProjectionBlocks {
  int first_clusters[kHeadKinds];  // of each part, for one tile of tokens
  int first_columns[kHeadKinds];   // of each part, in the output
  int clusters;
  float input_share;  // one over their number
  Divisor cluster;
  Divisor token_tiles;
  Divisor group_warps;
  Divisor token_warps;  // in a norm
  Divisor panel_chunks;
  Divisor output_quads;
  Divisor new_tokens;
  Divisor table_rows;
};

struct TileWork {
  int part;
  int head;          // within the part
  int rank;          // in the cluster
  int first_output;  // within the part
  int outputs;
  int first_token;
  int tokens;
  int warp;

  // Clusters that read the same weights are neighbours.
  __device__ __forceinline__ TileWork(const ProjectionParams& params,
                                      const ProjectionBlocks& blocks) {
    const int cluster = blocks.cluster.quotient(blockIdx.x),
              index = blocks.token_tiles.quotient(cluster);
    part = (index >= blocks.first_clusters[1]) + (index >= blocks.first_clusters[2]);
    head = index - blocks.first_clusters[part];
    rank = blocks.cluster.remainder(blockIdx.x);
    first_output = (head * blocks.cluster.value() + rank) * params.tile.outputs;
    outputs = min(params.tile.outputs, params.parts[part].outputs - first_output);
    first_token = blocks.token_tiles.remainder(cluster) * params.tile.tokens;
    tokens = min(params.tile.tokens, params.tokens - first_token);
    warp = warp_index();
  }
};

}  // namespace tileformer::decode
