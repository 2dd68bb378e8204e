#pragma once

// Stores a request and its expected outputs in a model file, and replays it.

#include <algorithm>
#include <array>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/deploy/difference.hpp"
#include "jagrec/deploy/verify.hpp"
#include "jagrec/io/model_file.hpp"

namespace jagrec {

/// A small request and the outputs that it should give, as `Program::run` takes and gives them by name.
struct ReferenceRequest {
  Dict<AnyValue<>> inputs{};
  Dict<AnyValue<>> outputs{};
};

namespace detail {

/// What a file says of one input or output, beside its tensors.
struct ReferenceValue {
  std::string name{};
  ValueKind kind = ValueKind::tensor;
  Keys keys{};
  std::optional<ColumnLayout> layout{};
  Keys tensors{};  // Those of `reference_slots` that it has.
  JAGREC_FIELDS(name, kind, keys, layout, tensors)
};

struct ReferenceValues {
  std::vector<ReferenceValue> inputs{};
  std::vector<ReferenceValue> outputs{};
  JAGREC_FIELDS(inputs, outputs)
};

/// In the order of JaggedSlot.
inline constexpr std::array<std::string_view, JaggedSlot::count> reference_slots{"values", "weights", "offsets",
                                                                                 "strides", "inverse_indices"};

inline std::string reference_tensor_name(const std::string& port, Index slot) {
  return text(reference_prefix, port, '.', reference_slots[slot]);
}

/// Throws unless the request has every input that the graph needs, every output, and nothing else.
inline StoredReference store_reference(const ReferenceRequest& reference, const Graph& graph) {
  std::vector<std::string> names;
  std::vector<AnyTensor<Cpu>> tensors;
  const auto store = [&](const Dict<AnyValue<>>& values, const Ports& ports) {
    for (const std::string& name : values.keys()) ports.names.index_of(name, "reference request");
    std::vector<ReferenceValue> stored;
    for (const Port& port : ports.ports) {
      if (!values.contains(port.name) || !values[port.name].values().type().present()) {
        if (!port.is_optional) fail("reference request", "at ", port.name, ", expected ", port.kind, ", got none");
        continue;
      }
      const ValueParts<Cpu>& parts = ValueAccess::parts(values[port.name]);
      std::vector<std::string> slots;
      for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
        if (!parts.slots[slot].type().present()) continue;
        slots.emplace_back(reference_slots[slot]);
        names.push_back(reference_tensor_name(port.name, slot));
        tensors.push_back(parts.slots[slot]);
      }
      stored.push_back({port.name, parts.kind, parts.keys, parts.layout, std::move(slots)});
    }
    return stored;
  };
  const ReferenceValues values{store(reference.inputs, input_ports(graph)),
                               store(reference.outputs, output_ports(graph))};
  return {write_json(to_attribute(values)), {std::move(names), std::move(tensors)}};
}

/// It is checked as any other request is where it enters.
inline AnyValue<> read_reference_value(const SafetensorsFile& file, const ReferenceValue& stored) {
  AnyValue<> value;
  ValueParts<Cpu>& parts = ValueAccess::parts(value);
  parts = {.kind = stored.kind, .keys = stored.keys, .layout = stored.layout};
  const bool has_bags = stored.kind == ValueKind::jagged_tensor || stored.kind == ValueKind::keyed_jagged_tensor;
  std::array<const AnyTensor<Cpu>*, JaggedSlot::count> present{};
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) {
    const bool is_needed = slot == JaggedSlot::values || (has_bags && slot == JaggedSlot::offsets);
    if (!is_needed && !(has_bags && stored.tensors.contains(reference_slots[slot]))) continue;
    parts.slots[slot] = file.copy(file[reference_tensor_name(stored.name, slot)], /*verifies=*/true, Cpu{});
    present[slot] = &parts.slots[slot];
  }
  if (has_bags)
    check_batch<Cpu>(stored.name, present, stored.kind == ValueKind::jagged_tensor ? 1 : stored.keys.size());
  if (stored.kind == ValueKind::keyed_tensor) {
    if (!stored.layout) fail(stored.name, "expected a KeyedTensor's layout, got none");
    stored.layout->expect_values(value.values().type());
  }
  return value;
}

/// Nothing if the model file has none.
[[gnu::cold]] inline std::optional<ReferenceRequest> read_reference(const std::filesystem::path& path) {
  const SafetensorsFile file(path);
  if (!file.metadata().contains(reference_entry)) return std::nullopt;
  const auto read = [&](const std::vector<ReferenceValue>& stored) {
    std::vector<std::string> names;
    std::vector<AnyValue<>> values;
    for (const ReferenceValue& value : stored) {
      names.push_back(value.name);
      values.push_back(read_reference_value(file, value));
    }
    return Dict<AnyValue<>>(std::move(names), std::move(values));
  };
  const auto stored = from_attribute<ReferenceValues>(parse_json(file.metadata()[reference_entry]));
  return ReferenceRequest{read(stored.inputs), read(stored.outputs)};
}

template <Eager From, Eager To>
AnyValue<To> transfer_value(const AnyValue<From>& value, const To& backend) {
  const ValueParts<From>& from = ValueAccess::parts(value);
  AnyValue<To> moved;
  ValueParts<To>& to = ValueAccess::parts(moved);
  to.kind = from.kind;
  to.keys = from.keys;
  to.layout = from.layout;
  for (Index slot = 0; slot < JaggedSlot::count; ++slot) to.slots[slot] = transfer(from.slots[slot], backend);
  return moved;
}

}  // namespace detail

/// As `save`, and the file also holds a request for `verify` to replay. Anyone who has the file can read that request.
///
///     const Dict<AnyValue<>> inputs{{"args.0", dense}, {"args.1", ids}};
///     save(exported, "model.safetensors", {inputs, {{"result", model(dense, ids)}}});
template <Eager B>
void save(const Exported<B>& model, const std::filesystem::path& path, const ReferenceRequest& reference) {
  const auto write_parameter = [&](Index i, detail::WriteBytes write) {
    detail::write_elements(model.parameters().keys()[i], model.parameters().values()[i], write);
  };
  detail::write_model(model, path, write_parameter, detail::store_reference(reference, model.graph()));
}

template <Eager B>
double no_adl::verify(const Program<B>& program, const std::filesystem::path& path, const VerifyOptions& options) try {
  const std::optional<ReferenceRequest> reference = detail::read_reference(path);
  if (!reference) detail::fail("metadata", "expected a reference request, got a file that was saved without one");

  const B backend = program.parameters().size() > 0 ? program.parameters().values().front().backend() : B{};
  std::vector<AnyValue<B>> inputs;
  for (const AnyValue<>& input : reference->inputs.values()) inputs.push_back(detail::transfer_value(input, backend));
  const Dict<AnyValue<B>> outputs = program.run(Dict<AnyValue<B>>(reference->inputs.keys(), std::move(inputs)));
  if (outputs.keys() != reference->outputs.keys()) {
    detail::fail("outputs", "expected ", reference->outputs.keys(), ", got ", outputs.keys());
  }

  double largest = 0;
  for (const auto& [name, expected] : reference->outputs) {
    const AnyValue<> actual = detail::transfer_value(outputs[name], Cpu{});
    const double difference =
        detail::largest_difference(detail::ValueAccess::parts(actual), detail::ValueAccess::parts(expected));
    if (difference == detail::unlike) {
      detail::fail(name, "expected the reference's ", expected.values().type(), ", got ", actual.values().type(),
                   " with other sizes, keys, integers or non-finite numbers");
    }
    if (!(difference <= options.tolerance)) {
      detail::fail(name, "expected a difference of at most ", options.tolerance, " from the reference, got ",
                   difference);
    }
    largest = std::max(largest, difference);
  }
  return largest;
} catch (const Error& error) {
  detail::fail(detail::kind_in_file(error), "verify", path.string(), ": ", error.what());
}

}  // namespace jagrec
