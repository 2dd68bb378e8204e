#pragma once

#include <string>
#include <utility>
#include <vector>

#include "jagrec/io/serialize.hpp"
#include "jagrec/pt2/aten/shapes.hpp"
#include "jagrec/pt2/trees.hpp"

// The ops that stand for a whole sparse module, which becomes a leaf again: TorchRec's IR ops, and jagrec's own.
namespace jagrec::detail::pt2 {

/// Records a call of the module that `metadata` describes. `weight` gives each of its tensors by its path within it.
inline Tree call_module(Call& c, const std::string& metadata, const Tree& arguments,
                        FunctionRef<Value(Index position, const std::string& path)> weight) {
  Draft& draft = c.draft();
  LeafCall call{.path = c.node().module, .input_spec = arguments.spec, .first_node = std::ssize(draft.graph().nodes)};
  std::vector<TensorType> types;
  for (const Value& slot : slots_in(arguments)) {
    types.push_back(slot.present() ? slot.type() : TensorType{});
    call.operands.push_back(slot.id);
  }
  const LeafOp<Cpu> op = c.import().leaves.make_op(metadata, arguments.spec, types);
  std::vector<TracedTensor> leaves;
  for (const Value& leaf : arguments.leaves) leaves.push_back(leaf.traced());
  std::vector<TracedTensor> parameters;
  for (const std::string& path : op.parameters().keys()) {
    const Value tensor = weight(std::ssize(parameters), path);
    parameters.push_back(tensor.traced());
    call.operands.push_back(tensor.id);
  }

  const auto recorded = LeafOpAccess::record(op, leaves, parameters);
  Tree result{recorded.spec};
  for (const TracedTensor& leaf : recorded.leaves) {
    call.outputs.push_back(result.leaves.emplace_back(draft.value_of(leaf)).id);
  }
  call.metadata = parse_json(op.metadata());
  call.output_spec = result.spec;
  call.parameter_names = op.parameters().keys();
  call.node_count = std::ssize(draft.graph().nodes) - call.first_node;
  if (call.node_count > 0) draft.graph().leaves.push_back(std::move(call));
  if (result.spec.type == "KeyedTensor") c.import().keyed_by_values[result.leaves.front().id] = result;
  return result;
}

/// As above, for the call's own module, from its `ir_metadata` and the archive's weights.
inline Tree call_encapsulated(Call& c, const Tree& arguments) {
  const std::string& path = c.node().module;
  const Attribute metadata =
      with_table_storage(gather_metadata(c.import().module_metadata, path), MetadataWriter::torchrec);
  return call_module(c, write_json(metadata), arguments, [&](Index /*position*/, const std::string& name) {
    return c.import().weight(join_path(path, name));
  });
}

/// The archive's signature says what the module took and gave, so its ops need not be read.
inline Results preserved_call(Call& c) {
  const Attribute& signature = c.argument("signature")["as_signature"];
  const auto tensor = [&](const Attribute& item) { return c.import().find(name_in(item)).tensor; };
  const pytree::Spec spec = arguments_of(TreespecReader({}).read_root(signature["in_spec"]));
  const Tree result = call_encapsulated(c, TreeBuilder(items_of(c.argument("inputs")), tensor).build(spec));
  Values slots = slots_in(result);
  slots.resize(c.node().results.size());
  return slots;
}

/// The batch or the KeyedTensor whose values these are. TorchRec's ops do not have its keys.
inline const Tree& keyed_with(Call& c, Value values, std::string_view type) {
  const auto found = c.import().keyed_by_values.find(values.id);
  if (found == c.import().keyed_by_values.end() || found->second.spec.type != type) {
    fail("", "cannot tell the keys of its ", type,
         "; give torch.export.export the paths from encapsulate_ir_modules as preserve_module_call_signature");
  }
  return found->second;
}

inline Results lookup_without_signature(Call& c) {
  c.ignore({"batch_size"});
  const Values given = c.tensors("tensors");
  if (given.size() != BatchChild::offsets + 1) fail("", "expected values, weights, lengths and offsets");
  const Tree& known = keyed_with(c, given.front(), keyed_jagged_type);
  Values slots = slots_in(known);
  std::ranges::copy(given, slots.begin());
  const Tree batch = batch_of(known.spec, slots);
  const Tree pooled = call_encapsulated(c, {{.type = "tuple", .children = {batch.spec}}, batch.leaves});
  if (pooled.spec.type != "KeyedTensor") fail("", "expected a module that pools, got ", pooled.spec);
  return split(pooled.leaves.front(), 1, c.size_list("dims"));
}

inline Results regroup_without_signature(Call& c) {
  c.ignore({"batch_size", "dims"});
  Tree list{{.type = "list"}, c.tensors("tensors")};
  for (const Value& values : list.leaves) list.spec.children.push_back(keyed_with(c, values, "KeyedTensor").spec);
  return call_encapsulated(c, {{.type = "tuple", .children = {list.spec}}, list.leaves}).leaves;
}

/// A node of the Python package's, which has the module's metadata, the spec of its arguments and its weights.
inline Results described_call(Call& c) {
  c.ignore({"sizes", "types"});
  Attribute::List items = items_of(c.argument("slots"));
  const auto tensor = [&](const Attribute& item) { return c.import().find(c.node().scope + name_in(item)).tensor; };
  const Attribute dumped(write_json(parse_json(c.string("input_spec"))["treespec"]));
  const Tree arguments = TreeBuilder(std::move(items), tensor).build(TreespecReader({}).read_root(dumped));
  const Values parameters = c.tensors("parameters");
  return call_module(c, c.string("metadata"), arguments,
                     [&](Index position, const std::string& path) {
                       if (position >= std::ssize(parameters)) fail("", "expected a tensor for ", path);
                       return parameters[position];
                     })
      .leaves;
}

/// A node of the Python package's that names one of jagrec's ops, for a method of a jagged or keyed type.
inline Results named_op(Call& c) {
  c.ignore({"sizes", "types"});
  const Values operands = c.tensors("operands");
  const Attribute attributes = parse_json(c.string("attributes"));
  if (c.string("op") == OffsetsToLengths::name && operands.size() == 1) {
    return lengths_of(operands.front(), c.result_dtype());
  }
  Values results = c.draft().call(c.string("op"), operands, attributes);
  std::erase_if(results, [](Value result) { return !result.present(); });
  return results;
}

inline void add_modules(Lowerings& table) {
  table.add(preserved_call_op, preserved_call);
  table.add("torchrec.ir_emb_lookup torchrec.ir_dynamic_batch_emb_lookup", lookup_without_signature);
  table.add("torchrec.ir_kt_regroup", regroup_without_signature);
  table.add("jagrec.leaf jagrec.module", described_call);
  table.add("jagrec.op", named_op);
}

}  // namespace jagrec::detail::pt2
