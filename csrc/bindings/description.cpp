#include "bindings/description.h"

#include <algorithm>
#include <array>

#include "bindings/names.h"
#include "common/launch.h"
#include "ops/attention.h"

namespace tileformer {
namespace {

using namespace layer;

class Parser {
 public:
  explicit Parser(const py::object& layer) : layer_(layer), names_(layer["tensors"]) {}

  Description description() {
    Description description{{},
                            layer_["norm_first"].cast<bool>(),
                            layer_["batch_first"].cast<bool>(),
                            layer_["save_memory"].cast<bool>(),
                            names_.cast<std::vector<std::string>>(),
                            layer_["seeds"].cast<int64_t>()};
    for (const py::handle fields : layer_["blocks"]) description.blocks.push_back(block(fields));
    return description;
  }

 private:
  Block block(py::handle fields) {
    const py::object branch = fields["branch"];
    return {norm(fields["norm"]),
            projection(branch["first"]),
            inner(branch),
            branch["dropout"].cast<double>(),
            projection(branch["last"]),
            fields["dropout"].cast<double>(),
            maybe_tensor(fields["scale"]),
            fields["drop_path"].cast<double>(),
            fields["output_norm"].is_none() ? std::nullopt
                                            : std::optional(norm(fields["output_norm"]))};
  }

  std::variant<Attention, FeedForward> inner(const py::object& branch) const {
    if (!branch.contains("heads"))
      return FeedForward{branch["activation"].cast<Activation>(), branch["gated"].cast<bool>()};
    const auto heads = branch["heads"].cast<int64_t>();
    const auto [left, right] = branch["window"].cast<std::array<int64_t, 2>>();
    Attention attention{heads,
                        branch["scale"].cast<std::optional<double>>(),
                        branch["cross"].cast<bool>(),
                        branch["key_heads"].cast<std::optional<int64_t>>().value_or(heads),
                        branch["head_size"].cast<std::optional<int64_t>>(),
                        branch["rotates"].cast<bool>(),
                        branch["softcap"].cast<double>(),
                        {band_reach(left), band_reach(right)}};
    for (const py::handle fields : branch["head_norms"])
      attention.head_norms.push_back(norm(fields));
    return attention;
  }

  Projection projection(py::handle fields) {
    Projection result{.transposed = fields["transposed"].cast<bool>(),
                      .frozen = fields["frozen"].cast<bool>(),
                      .fp8 = fields.attr("get")("fp8", false).cast<bool>()};
    for (const py::handle name : fields["weights"]) result.weights.push_back(tensor(name));
    for (const py::handle name : fields["biases"]) result.biases.push_back(maybe_tensor(name));
    for (const py::handle adapter : fields["adapters"]) {
      result.adapters.push_back({adapter["part"].cast<int>(), tensor(adapter["down"]),
                                 tensor(adapter["up"]), adapter["rank"].cast<int64_t>(),
                                 adapter["scale"].cast<double>(), adapter["dropout"].cast<double>(),
                                 next_site_++});
    }
    return result;
  }

  Norm norm(py::handle fields) const {
    return {maybe_tensor(fields["weight"]), maybe_tensor(fields["bias"]),
            fields["eps"].cast<double>(), fields["kind"].cast<NormKind>(),
            fields["weight_offset"].cast<double>()};
  }

  int tensor(py::handle name) const { return names_.attr("index")(name).cast<int>(); }

  std::optional<int> maybe_tensor(py::handle name) const {
    return name.is_none() ? std::nullopt : std::optional(tensor(name));
  }

  py::object layer_;
  py::object names_;
  int next_site_ = kFirstAdapterSite;
};

// `is_split` is for attention whose query, key and value do not come from one GEMM.
void check(const Projection& projection, int shares, bool is_split) {
  const auto count = std::ssize(projection.weights);
  require(count == 1 || (count == shares && !projection.transposed),
          "a projection has one weight, or one for each of its outputs, which are not transposed");
  require(projection.biases.empty() ||
              (std::ssize(projection.biases) == count && !projection.present_biases().empty()),
          "a projection has a place for a bias beside each weight, or no bias");
  require(!is_split || count == 3 || (!projection.transposed && projection.adapters.empty()),
          "a weight that is split can be neither transposed nor adapted");
  for (const Adapter& adapter : projection.adapters)
    require(adapter.part >= 0 && adapter.part < count && adapter.rank > 0, "an adapter is amiss");
}

void check(const Attention& attention, bool batch_first) {
  require(
      attention.heads > 0 && attention.key_heads > 0 && attention.heads % attention.key_heads == 0,
      "the number of heads must be a positive multiple of the number of key heads");
  require(attention.head_norms.empty() || attention.head_norms.size() == 2,
          "both queries and keys have a norm, or neither");
  require(!attention.rotates || (batch_first && !attention.cross),
          "only self-attention with the batch first can rotate");
}

void check(const Description& layer) {
  require(!layer.blocks.empty() && layer.blocks.size() <= kMostBlocks &&
              layer.tensor_names.size() <= kMostTensors,
          "a layer has no blocks, or too many blocks or tensors");
  std::array<int, 2> attentions{};
  for (const Block& block : layer.blocks) {
    const Attention* attention = block.attention();
    check(block.first, attention != nullptr ? 3 : block.is_gated() ? 2 : 1, block.is_cross());
    check(block.last, 1, false);
    require(layer.norm_first ||
                (!block.is_scaled() && !block.output_norm && block.norm.weight_offset == 0),
            "only a pre-norm layer can scale or normalise a branch, or offset a norm's weight");
    require(!block.scale || !block.output_norm, "a branch has a scale or a norm, not both");
    require(attention != nullptr || block.first.fp8 == block.last.fp8,
            "both of a feed-forward block's projections are in FP8, or neither");
    if (attention == nullptr) continue;
    check(*attention, layer.batch_first);
    ++attentions.at(attention->cross ? 1 : 0);
  }
  require(std::ranges::max(attentions) <= 1, "a layer has one attention of each kind at most");
}

}  // namespace

Description parse_description(const std::string& text) {
  const py::gil_scoped_acquire gil;
  Description description = Parser(py::module_::import("json").attr("loads")(text)).description();
  check(description);
  return description;
}

}  // namespace tileformer
