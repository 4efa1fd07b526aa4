#include "bindings/layer.h"

#include <pybind11/functional.h>

#include <chrono>

#include "bindings/names.h"
#include "layer/placement.h"
#include "layer/replay.h"
#include "layer/saved.h"
#include "ops/gradients.h"
#include "ops/layer/autograd.h"

namespace tileformer {
namespace {

using namespace layer;

// From the JSON of `_blocks/description.py`.
Description parse_description(const std::string& text) {
  const py::gil_scoped_acquire gil;
  const py::object layer = py::module_::import("json").attr("loads")(text);
  const py::object names = layer["tensors"];
  const auto tensor = [&](py::handle name) { return names.attr("index")(name).cast<int>(); };
  const auto maybe_tensor = [&](const py::object& name) {
    return name.is_none() ? std::nullopt : std::optional(tensor(name));
  };
  const auto projection = [&](const py::object& parts) {
    Projection result;
    for (const py::handle name : parts["weights"]) result.weights.push_back(tensor(name));
    for (const py::handle name : parts["biases"]) result.biases.push_back(tensor(name));
    const size_t count = result.weights.size();
    require((count == 1 || count == 3) && (result.biases.empty() || result.biases.size() == count),
            "a projection has one weight or three, and as many biases or none");
    return result;
  };

  Description description{{},
                          layer["norm_first"].cast<bool>(),
                          layer["batch_first"].cast<bool>(),
                          layer["save_memory"].cast<bool>(),
                          names.cast<std::vector<std::string>>()};
  for (const py::handle block : layer["blocks"]) {
    const py::object norm = block["norm"], branch = block["branch"];
    Block& added = description.blocks.emplace_back(Block{
        {maybe_tensor(norm["weight"]), maybe_tensor(norm["bias"]), norm["eps"].cast<double>()},
        projection(branch["first"]),
        {},
        branch["dropout"].cast<double>(),
        projection(branch["last"]),
        block["dropout"].cast<double>()});
    const bool attends = branch.contains("heads");
    if (attends) added.inner = Attention{branch["heads"].cast<int64_t>()};
    if (!attends) added.inner = FeedForward{branch["activation"].cast<Activation>()};
    require(added.last.weights.size() == 1 && (attends || added.first.weights.size() == 1),
            "only attention's first projection can have parts");
  }
  require(!description.blocks.empty() && description.blocks.size() <= kMostBlocks &&
              description.tensor_names.size() <= kMostTensors,
          "a layer has no blocks, or too many blocks or tensors");
  return description;
}

// PyTorch lets go of the GIL just before it waits for the device. So with the GIL, and after a
// moment for a thread that has just let go, no other Python thread is about to.
void capture_alone(const std::function<void()>& capture) {
  constexpr std::chrono::microseconds kMoment(30);
  const py::gil_scoped_acquire gil;
  const auto start = std::chrono::steady_clock::now();
  while (std::chrono::steady_clock::now() - start < kMoment) continue;
  capture();
}

Problem problem_of(std::string_view description, const std::array<int64_t, 3>& sizes,
                   const std::vector<int64_t>& inner_widths, ScalarType input_dtype,
                   const std::vector<ScalarType>& dtypes, const Options& options, int capability,
                   int multiprocessors, int masks, std::optional<int64_t> packed_tokens) {
  Problem problem{.tokens = packed_tokens.value_or(sizes[0] * sizes[1]),
                  .batch = sizes[0],
                  .length = sizes[1],
                  .packed = packed_tokens.has_value(),
                  .width = sizes[2],
                  .description = described(description),
                  .input_dtype = kernel_dtype(input_dtype),
                  .attention = options.attention,
                  .causal = options.causal,
                  .gpu = {.capability = capability, .multiprocessors = multiprocessors}};
  if (options.autocast_dtype) problem.autocast = kernel_dtype(*options.autocast_dtype);
  for (size_t i = 0; i < inner_widths.size(); ++i) problem.inner_widths.at(i) = inner_widths[i];
  for (size_t i = 0; i < dtypes.size(); ++i) problem.dtypes.at(i) = kernel_dtype(dtypes[i]);
  for (int m = 0; m < masks; ++m)
    problem.masks.at(m) = {MaskKind::kFloat32, {0, 0, sizes[1], 1}, {1, 1, sizes[1], sizes[1]}};
  return problem;
}

template <size_t kBits>
std::vector<int> members(const std::bitset<kBits>& set) {
  std::vector<int> indices;
  for (size_t i = 0; i < kBits; ++i) {
    if (set[i]) indices.push_back(static_cast<int>(i));
  }
  return indices;
}

void bind_plans(py::module_& module) {
  py::class_<Problem>(module, "Problem")
      .def(py::init(&problem_of))
      .def("saves_input", saves_input_itself)
      .def("saved_size",
           [](const Problem& problem) {
             const SavedSize size = saved_size(problem);
             return std::tuple(size.fixed, size.for_each_token, size.for_each_score);
           })
      .def("plan_forward", plan_forward)
      .def("plan_backward",
           [](const Problem& problem, const std::vector<bool>& wanted, bool spends_saved) {
             return plan_backward(problem, Wanted::of(wanted, spends_saved));
           });
  module.def("score_pitch", score_pitch);

  py::class_<Plan>(module, "Plan")
      .def_readonly("pooled", &Plan::pooled)
      .def("peak_bytes", peak_bytes)
      .def("steps",
           [](const Plan& plan) {
             py::list steps;
             for (const auto& [name, run, a] : plan.steps)
               steps.append(py::make_tuple(name, members(a.reads), members(a.writes),
                                           members(a.dropout_sites)));
             return steps;
           })
      .def("buffers",
           [](const Plan& plan) {
             py::list buffers;
             for (const Place& p : plan.places)
               buffers.append(py::make_tuple(p.name, p.allocation, p.offset, p.bytes));
             return buffers;
           })
      .def("allocations", [](const Plan& plan) {
        py::list allocations;
        for (const Allocation& a : plan.allocations)
          allocations.append(
              py::make_tuple(a.kind, a.tag == kSaved, a.bytes, a.first_step, a.last_step));
        return allocations;
      });
}

}  // namespace

void bind_layer(py::module_& module) {
  set_description_parser(parse_description);
  set_capture_guard(capture_alone);
  py::class_<Options>(module, "LayerOptions")
      .def(py::init<AttentionKind, bool, bool, MaybeDtype, int64_t>())
      .def_readonly("causal", &Options::causal)
      .def_readonly("true_keeps", &Options::true_keeps)
      .def_readonly("autocast_dtype", &Options::autocast_dtype)
      .def_readonly("longest", &Options::longest);
  module.def("set_layer_reference",
             [](Reference reference) { immortal<Reference>() = std::move(reference); });

  const py::call_guard<py::gil_scoped_release> unlocked;
  module.def("run_layers", run_layers, unlocked);
  // The two passes by themselves, for a graph that draws the seed and records the gradient itself.
  module.def(
      "layer_forward",
      [](const Tensor& input, std::string_view description, const std::vector<Tensor>& tensors,
         const MaybeMasks& masks, const MaybeTensor& seed, const Options& options, bool saves) {
        Forwarded results =
            forward(input, {described(description), tensors, masks, {}, seed, options}, saves);
        return std::pair(std::move(results.output), std::move(results.saved));
      },
      unlocked);
  module.def(
      "layer_backward",
      [](const Tensor& grad_output, const MaybeTensor& input, ScalarType input_dtype,
         const Tensor& saved, std::string_view description, const std::vector<Tensor>& tensors,
         const MaybeMasks& masks, const MaybeTensor& seed, const Options& options,
         const std::vector<bool>& wanted) {
        const Gradients gradients = backward(
            grad_output, or_absent(input), input_dtype, saved,
            {described(description), tensors, masks, {}, seed, options}, Wanted::of(wanted, false));
        std::vector<Tensor> ordered(wanted.size());
        for (size_t i = 0; i < ordered.size(); ++i)
          ordered[i] = gradients.at(tag_of_argument(i, ordered.size()));
        return ordered;
      },
      unlocked);
  bind_plans(module);
}

}  // namespace tileformer
