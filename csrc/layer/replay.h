// Launches that come back with the same addresses, replayed as a CUDA graph. A graph holds only
// numbers: it keeps no memory alive, and runs only when the caller has those very addresses again.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace tileformer::layer {

// `launch` must depend on nothing but `plan` and `addresses`, and must not allocate. Returns false
// if nothing was put on the stream, which is then left to the caller.
bool replay(const std::shared_ptr<const uint64_t>& plan, std::span<char* const> addresses,
            const std::function<void(cudaStream_t)>& launch, cudaStream_t stream);

// While any stream is captured, CUDA fails another thread's wait for the whole device. So captures
// run through `guard`, which should hold such threads back.
using CaptureGuard = void (*)(const std::function<void()>& capture);
void set_capture_guard(CaptureGuard guard);

}  // namespace tileformer::layer
