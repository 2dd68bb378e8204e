// The extension jagrec._native. jagrec/_native.pyi has its contracts.

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <exception>
#include <filesystem>
#include <string>
#include <vector>

#include "arrow_table.hpp"
#include "id_maps.hpp"
#include "importer.hpp"
#include "jagrec/graph/dot.hpp"
#include "models.hpp"
#include "runner.hpp"
#include "versions.hpp"

namespace jagrec::python {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// `error_class` is jagrec.Error. Any other exception goes on to nanobind's translators.
void raise_error(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    // A message may quote a damaged file.
    const auto size = static_cast<Py_ssize_t>(std::strlen(error.what()));
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(error.what(), size, "backslashreplace"));
    PyErr_SetObject(static_cast<PyObject*>(error_class), nb::make_tuple(message, detail::text(error.kind())).ptr());
  }
}

void bind_models(nb::module_& module) {
  using Model = Exported<>;
  nb::class_<Model>(module, "Model")
      .def("parameters", &describe_parameters)
      .def("tables", &describe_tables)
      .def("layers", &describe_layers)
      .def("id_maps", &describe_id_maps)
      .def("inputs", [](const Model& model) { return describe_ports(detail::input_ports(model.graph())); })
      .def("outputs", [](const Model& model) { return describe_ports(detail::output_ports(model.graph())); })
      .def("bounds", &describe_bounds)
      .def("input_spec", [](const Model& model) { return describe_spec(model.graph().input_spec()); })
      .def("output_spec", [](const Model& model) { return describe_spec(model.graph().output_spec()); })
      .def("node_count", [](const Model& model) { return model.graph().nodes().size(); })
      .def("graph_text", [](const Model& model) { return detail::text(model.graph()); })
      .def("graph_dot", [](const Model& model) { return to_dot(model.graph()); })
      .def("quantized", &quantized)
      .def("save", &save_model, nb::arg("path"), nb::arg("reference").none(), nb::arg("chunks").none());

  const auto open_file = [](const std::filesystem::path& path, bool copy_weights, bool verify_weights) {
    return load(path, {.copy_weights = copy_weights, .verify_weights = verify_weights});
  };
  module.def("open_file", open_file, nb::arg("path"), nb::arg("copy_weights"), nb::arg("verify_weights"), WithoutGil());
  module.def("open_archive", &open_archive, nb::arg("path"), nb::arg("copy_weights"), WithoutGil());
  module.def("covered_ops", &covered_ops);
  module.def("read_reference", &read_reference);

  nb::class_<Runner>(module, "Runner")
      .def(nb::init<const Model&, int>(), WithoutGil())
      .def("run", &Runner::run)
      .def("time_steps", &Runner::time_steps)
      .def("describe_steps", &Runner::describe_steps)
      .def("unknown_id_counts", &Runner::unknown_id_counts)
      .def("verify", &Runner::verify, WithoutGil());

  module.def("id_table_shape", &id_table_shape);
  module.def("make_id_table", &make_id_table);
}

void bind_versions(nb::module_& module) {
  nb::class_<VersionWriter>(module, "VersionWriter")
      .def(nb::init<const std::filesystem::path&, const std::optional<std::string>&>(), nb::arg("folder"),
           nb::arg("table_format").none(), WithoutGil())
      .def("continues", &VersionWriter::continues, WithoutGil())
      .def("write", &VersionWriter::write)
      .def("close", &VersionWriter::close);
  module.def("newest_version", &newest_version);
  module.def("compact", [](const std::filesystem::path& folder) { return compact(folder); }, WithoutGil());
}

void bind_arrays(nb::module_& module) {
  module.def("widen_bfloat16", [](const Array& array) { return to_numpy(copy_for_numpy(to_tensor(array))); });
  module.def("largest_difference", [](const Array& actual, const Array& expected) {
    return detail::largest_difference(to_tensor(actual), to_tensor(expected));
  });

  const auto bags = [](nb::pointer_and_handle<ArrowTable> table, const std::vector<Index>& columns,
                       const std::string& dtype,
                       bool skips_nulls) { return table.p->bags(table.h, columns, named<DType>(dtype), skips_nulls); };
  nb::class_<ArrowTable>(module, "ArrowTable")
      .def(nb::init<nb::handle>())
      .def("has_records", &ArrowTable::has_records)
      .def("rows", &ArrowTable::rows)
      .def("names", &ArrowTable::names)
      .def("number_format", &ArrowTable::number_format)
      .def("bags", bags, nb::arg("columns"), nb::arg("dtype"), nb::arg("skips_nulls"));
}

}  // namespace
}  // namespace jagrec::python

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // A program in a global variable may outlive the interpreter.
  const nanobind::object error_class = nanobind::module_::import_("jagrec._error").attr("Error");
  module.attr("Error") = error_class;
  nanobind::register_exception_translator(&jagrec::python::raise_error, error_class.ptr());
  jagrec::python::bind_models(module);
  jagrec::python::bind_versions(module);
  jagrec::python::bind_arrays(module);
}
