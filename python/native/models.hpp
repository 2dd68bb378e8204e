#pragma once

// What Python can learn of a model, and how it saves one. jagrec/_native.pyi has the contracts.

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "jagrec/deploy/quantize.hpp"
#include "jagrec/deploy/quantize_dense.hpp"
#include "jagrec/deploy/reference.hpp"
#include "jagrec/ops/rejections.hpp"
#include "values.hpp"

namespace jagrec::python {

inline nb::object to_python(const Attribute& attribute) {
  if (attribute.is_null()) return nb::none();
  if (attribute.is<bool>()) return nb::bool_(attribute.boolean());
  if (attribute.is<std::int64_t>()) return nb::int_(attribute.integer());
  if (attribute.is<double>()) return nb::float_(attribute.number());
  if (attribute.is<std::string>()) return nb::cast(attribute.string());
  if (attribute.is<Attribute::Record>()) {
    nb::dict fields;
    for (const auto& [name, field] : attribute.record()) fields[name.c_str()] = to_python(field);
    return fields;
  }
  nb::list items;
  for (const Attribute& item : attribute.list()) items.append(to_python(item));
  return items;
}

/// A part that is a port has the type "port", and no children.
inline nb::tuple describe_spec(const pytree::Spec& spec) {
  nb::list children;
  if (detail::port_kind(spec)) return nb::make_tuple("port", nb::none(), nb::list(), children);
  for (const pytree::Spec& child : spec.children) children.append(describe_spec(child));
  return nb::make_tuple(spec.type, to_python(spec.context), to_list(spec.names), children);
}

inline nb::list describe_ports(const detail::Ports& ports) {
  nb::list described;
  for (const Port& port : ports.ports) {
    const Shape fixed = port.sizes.to_shape();
    nb::list shape;
    for (int axis = 0; axis < fixed.rank(); ++axis) {
      shape.append(fixed[axis] == dynamic ? nb::cast(detail::text(port.sizes[axis])) : nb::cast(fixed[axis]));
    }
    described.append(nb::make_tuple(port.name, detail::text(port.kind), detail::text(port.dtype), nb::tuple(shape),
                                    port.is_weighted, nb::tuple(to_list(port.keys)), nb::tuple(nb::cast(port.widths)),
                                    port.key_dim, nb::tuple(to_list(port.required_keys)), port.is_optional,
                                    detail::text(port)));
  }
  return described;
}

inline nb::list describe_bounds(const Exported<>& model) {
  const Keys paths = model.graph().input_spec().leaf_paths(detail::input_root);
  nb::list described;
  for (const SizeHint& hint : model.graph().hints()) {
    if (hint.size.min == 0 && !hint.size.max) continue;
    described.append(nb::make_tuple(hint.size.min, hint.size.max,
                                    detail::text("at ", paths[hint.input], ", ", detail::describe_size(hint))));
  }
  return described;
}

inline nb::list describe_parameters(const Exported<>& model) {
  nb::list described;
  for (const auto& [path, tensor] : model.parameters()) {
    const Shape& shape = tensor.type().shape;
    const nb::tuple sizes(nb::cast(std::vector<Index>(shape.begin(), shape.end())));
    described.append(nb::make_tuple(path, detail::text(tensor.dtype()), sizes));
  }
  return described;
}

inline nb::list describe_tables(const Exported<>& model) {
  nb::list described;
  for (const auto& [value, table] : detail::tables_of(model.graph())) {
    nb::list names;
    nb::list keys;
    for (const EmbeddingBagConfig& config : table.configs) {
      if (config.feature_names.front() == detail::plain_ids_key) continue;
      names.append(config.name);
      for (const std::string& key : config.feature_names) keys.append(key);
    }
    const EmbeddingBagConfig& config = table.configs.front();
    described.append(nb::make_tuple(table.path, names, keys, config.num_embeddings, config.embedding_dim,
                                    detail::text(config.data_type), detail::weight_type(config).bytes(),
                                    table.other_reader));
  }
  return described;
}

inline nb::list describe_layers(const Exported<>& model) {
  nb::list described;
  for (const auto& [value, layer] : detail::layers_of(model.graph())) {
    described.append(nb::make_tuple(layer.path, layer.in_features, layer.out_features, detail::text(layer.data_type),
                                    layer.other_reader));
  }
  return described;
}

/// The formats of the tables, and then of the layers.
inline Exported<> quantized(const Exported<>& model, const std::vector<std::string>& formats) {
  const nb::gil_scoped_release released;
  std::size_t next = 0;
  const auto format_of = [&](const auto& /*weight*/) { return named<DataType>(formats.at(next++)); };
  return quantize_dense(detail::quantize_tables(model, format_of), format_of);
}

/// Writes the arrays that `chunks(name)` yields. The caller does not hold the GIL.
inline void write_chunks(const std::string& name, Index bytes, const nb::object& chunks, detail::WriteBytes write) {
  const nb::gil_scoped_acquire acquired;
  Index written = 0;
  for (const nb::handle item : chunks(name)) {
    const auto chunk = nb::cast<Array>(item);
    const auto size = static_cast<Index>(chunk.nbytes());
    written += size;
    if (written > bytes) detail::fail(name, "expected ", bytes, " bytes, got ", written, " or more");
    const nb::gil_scoped_release released;
    write(chunk.data(), size);
  }
  if (written != bytes) detail::fail(name, "expected ", bytes, " bytes, got ", written);
}

inline void save_model(const Exported<>& model, const std::filesystem::path& path,
                       const std::optional<nb::tuple>& reference, const nb::object& chunks) {
  std::optional<BorrowedValues> inputs;
  std::optional<BorrowedValues> outputs;
  detail::StoredReference stored;
  if (reference) {
    const detail::Ports input_ports = detail::input_ports(model.graph());
    const detail::Ports output_ports = detail::output_ports(model.graph());
    inputs.emplace(nb::cast<nb::list>((*reference)[0]), input_ports.ports, Cpu{});
    outputs.emplace(nb::cast<nb::list>((*reference)[1]), output_ports.ports, Cpu{});
    stored = detail::store_reference({{input_ports.names, inputs->values()}, {output_ports.names, outputs->values()}},
                                     model.graph());
  }
  const auto write_parameter = [&](Index i, detail::WriteBytes write) {
    const std::string& name = model.parameters().keys()[i];
    const AnyTensor<Cpu>& tensor = model.parameters().values()[i];
    if (chunks.is_none()) {
      detail::write_elements(name, tensor, write);
    } else {
      write_chunks(name, tensor.type().bytes(), chunks, write);
    }
  };
  const nb::gil_scoped_release released;
  detail::write_model(model, path, write_parameter, stored);
}

inline nb::object read_reference(const std::filesystem::path& path) try {
  const std::optional<ReferenceRequest> reference = detail::read_reference(path);
  if (!reference) return nb::none();
  const auto to_dict = [](const Dict<AnyValue<>>& values) {
    nb::dict dict;
    for (const auto& [name, stored] : values) {
      AnyValue<> value = stored;
      copy_for_numpy(value);
      dict[name.c_str()] = to_parts(value);
    }
    return dict;
  };
  return nb::make_tuple(to_dict(reference->inputs), to_dict(reference->outputs));
} catch (const Error& error) {
  detail::fail(detail::kind_in_file(error), "reference request", path.string(), ": ", error.what());
}

}  // namespace jagrec::python
