#pragma once

// Loads a model file, and then prints, compiles and runs what it accepts.

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <set>

#include "tests/fuzz/json_mutator.hpp"
#include "tests/fuzz/target.hpp"
#include "tests/ops/op_cases.hpp"
#include "tests/support/everything.hpp"
#include "tests/support/safetensors.hpp"

namespace fuzz::model {

using namespace jagrec;
using Tensors = std::vector<AnyTensor<>>;

/// In the folder that tests/fuzz/run gives this process.
inline std::filesystem::path scratch_file() { return "model.safetensors"; }

inline std::string bytes_of(const Exported<>& model) {
  save(model, scratch_file());
  return test::read_file(scratch_file());
}

/// Or nearly every change would stop at a checksum.
inline std::string unchecked_bytes_of(const Exported<>& model) {
  return test::SafetensorsParts(bytes_of(model)).drop_checksums().bytes();
}

inline pytree::Spec list_of_tensors(std::size_t count) {
  return {.type = "list", .children = std::vector<pytree::Spec>(count, {.type = "tensor"})};
}

/// What one node needs of a model. A change to a small file is more likely to reach that node's kernel.
inline Exported<> cut_at(const Exported<>& model, const Node& node) {
  detail::Rewrite<Cpu> cut(model);
  cut.graph().leaves.clear();
  cut.graph().outputs = node.outputs;
  std::erase_if(cut.graph().outputs, [&](ValueId value) { return !model.graph().types()[value].present(); });
  cut.graph().output_spec = list_of_tensors(cut.graph().outputs.size());
  const Exported<> nodes = std::move(cut).finish();

  std::set<ValueId> used;
  for (const Node& kept : nodes.graph().nodes()) used.insert(kept.operands.begin(), kept.operands.end());
  detail::Rewrite<Cpu> trim(nodes);
  std::erase_if(trim.parameters(), [&](const auto& parameter) { return !used.contains(parameter.value); });
  return std::move(trim).finish();
}

/// Floats are inputs with a free first axis. The other operands are weights, and so keep their recorded elements.
inline Exported<> model_of(const test::ops::Call& call) {
  GraphBuilder<> builder(builtin_ops<Cpu>());
  std::vector<GraphBuilder<>::Value> operands(call.operands.size());
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const AnyTensor<>& operand = call.operands[i];
    if (operand.type().present() && operand.dtype() != DType::float32)
      operands[i] = builder.parameters(test::text(i), operand);
  }
  for (std::size_t i = 0; i < operands.size(); ++i) {
    const AnyTensor<>& operand = call.operands[i];
    if (operand.dtype() != DType::float32) continue;
    const bool is_fixed = operand.rank() > 0 && test::ops::needs_static_sizes(call.op);
    operands[i] = builder.input("", is_fixed ? mark_static(operand, 0) : operand);
  }
  auto outputs = builder.call(call.op, operands, call.attributes.record());
  std::erase_if(outputs, [](const auto& output) { return !output.type().present(); });
  return builder.finish(outputs);
}

/// Between them, these have each kind of leaf, hints, and both kinds of batch.
inline std::vector<Exported<>> seed_models() {
  using namespace test::every_op;
  const test::Ids fixed = mark_dynamic(test::random_batch({"a", "b"}, {.weighted = true}), {.samples{"batch", 0, 9}});
  const Tensor<float> dense = mark_dynamic(test::random_tensor({3, 2}, 0), 0, {"batch"});
  return {trace(everything(), dense, fixed), trace(sparse_everything(), fixed), trace(sparse_everything(), raw_ids(3))};
}

inline std::vector<std::string> seeds() {
  std::vector<std::string> files;
  for (const Exported<>& model : seed_models()) {
    files.push_back(bytes_of(model));
    files.push_back(unchecked_bytes_of(model));
    std::set<std::string> seen;
    for (const Node& node : model.graph().nodes()) {
      if (seen.insert(node.op).second) files.push_back(unchecked_bytes_of(cut_at(model, node)));
    }
  }
  const auto calls = test::ops::recorded_calls("../ops.jsonl");
  require(calls.size() == builtin_ops<Cpu>().schemas().size(), "the seeds use every op");
  for (const auto& [op, recorded] : calls) files.push_back(unchecked_bytes_of(model_of(recorded.front())));
  return files;
}

/// Small numbers in a tensor of any type, with `samples` for its free sizes.
inline AnyTensor<> any_input(TensorType type, Index samples) {
  for (int axis = 0; axis < type.shape.rank(); ++axis) {
    if (type.shape[axis] == dynamic) type.shape = type.shape.with_size(axis, samples);
  }
  const AnyTensor<> tensor = AnyTensor<>::empty(type);
  const TensorRef elements = detail::ref_of(tensor);
  Cpu().fill_zero(elements.address, type.bytes());
  for (Index i = 0; i < std::min<Index>(type.shape.numel(), 64); ++i) {
    elements.data<std::uint8_t>()[i * size_of(type.dtype)] = static_cast<std::uint8_t>(i);
  }
  return tensor;
}

/// Appends a tensor for each leaf of `spec`: a valid batch where the spec and the graph's types allow one.
inline void add_inputs(const Graph& graph, const pytree::Spec& spec, Index samples, Tensors& inputs) {
  const auto next_type = [&] { return graph.types()[graph.parameter_paths().size() + inputs.size()]; };
  if (spec.type == detail::tensor_type) return inputs.push_back(any_input(next_type(), samples));
  if (spec.type == detail::keyed_jagged_type && spec.context.is<Keys>() && !spec.context.keys().empty()) {
    const std::vector<bool> slots = detail::slots_of(spec);
    if (slots.size() == 6) {
      const auto batch = pytree::flatten(test::random_batch(
          spec.context.keys(), {.samples = samples, .rows = 1000, .weighted = slots[1], .deduplicated = slots[5]}));
      if (detail::slots_of(batch.spec) == slots) {
        for (const AnyTensor<>& part : batch.leaves) {
          const bool fits = part.dtype() == next_type().dtype && detail::may_equal(part.shape(), next_type().shape);
          inputs.push_back(fits ? part : any_input(next_type(), samples));
        }
        return;
      }
    }
  }
  for (const pytree::Spec& child : spec.children) add_inputs(graph, child, samples, inputs);
}

/// The model as a function from a list of tensors to another, whatever its specs say.
inline Exported<> flattened(const Exported<>& model) {
  detail::Rewrite<Cpu> rewrite(model);
  rewrite.graph().input_spec = {.type = "tuple", .children = {list_of_tensors(rewrite.inputs().size())}};
  rewrite.graph().output_spec = list_of_tensors(model.graph().outputs().size());
  return std::move(rewrite).finish();
}

inline void compile_and_run(const Exported<>& model) {
  const Program<> program = compile(flattened(model));
  Workspace<> workspace;
  for (const Index samples : {3, 0}) {
    attempt([&] {
      Tensors inputs;
      add_inputs(model.graph(), model.graph().input_spec(), samples, inputs);
      for (const AnyTensor<>& output : program.run<Tensors>(workspace, inputs)) output.clone();
    });
  }
}

inline void run(std::string_view input) {
  test::write_file(scratch_file(), std::string(input));
  // ASan guards the ends of copies, and not of tensors within a mapping.
  const Exported<> model = load(scratch_file(), {.copy_weights = true});
  if (input.size() % 8 == 1) {
    must_succeed([&] { require(detail::text(model.graph()) != to_dot(model.graph()), "a table is not a picture"); });
  }
  compile_and_run(model);
}

/// Changes the header's JSON, and repairs its length.
inline std::string mutate(std::string file, Random& random) {
  std::uint64_t size = 0;
  if (file.size() < sizeof size) return file;
  std::memcpy(&size, file.data(), sizeof size);
  if (size > file.size() - sizeof size) return file;
  const std::string header = mutate_json(file.substr(sizeof size, size), random);
  file.replace(sizeof size, size, header);
  size = header.size();
  std::memcpy(file.data(), &size, sizeof size);
  return file;
}

inline constexpr Target target{"model", seeds, run, mutate};

}  // namespace fuzz::model
