// The functions of <jagrec/jagrec.h>.

#include <algorithm>
#include <cstddef>
#include <exception>
#include <memory>
#include <new>
#include <string>
#include <utility>
#include <vector>

#include "c_values.hpp"
#include "jagrec/jagrec.h"
#include "jagrec/serve.hpp"

struct jagrec_error {
  jagrec_error_kind kind;
  std::string message;
};

namespace jagrec::detail {
namespace {

Keys names_of(const std::vector<Port>& ports) {
  std::vector<std::string> names;
  names.reserve(ports.size());
  for (const Port& port : ports) names.push_back(port.name);
  return {std::move(names)};
}

/// For when there is no room even for an error. Its message fits within the string itself.
jagrec_error* out_of_memory() {
  static jagrec_error error{JAGREC_OUT_OF_MEMORY, "out of memory"};
  return &error;
}

jagrec_error* make_error(jagrec_error_kind kind, const char* message) noexcept try {
  return new jagrec_error{kind, message};
} catch (const std::bad_alloc&) {
  return out_of_memory();
}

/// No exception may reach a caller in another language.
jagrec_error* error_of(FunctionRef<void()> action) noexcept {
  static_assert(JAGREC_INTERNAL == enum_names(ErrorKind{}).size());
  try {
    action();
    return nullptr;
  } catch (const Error& error) {
    return make_error(static_cast<jagrec_error_kind>(error.kind()), error.what());
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  } catch (const std::exception& error) {
    return make_error(JAGREC_INTERNAL, error.what());
  }
}

void expect_pointer(std::string_view function, std::string_view argument, const void* pointer) {
  if (pointer == nullptr) fail(function, "expected ", argument, ", got a null pointer");
}

const jagrec_port* listed(const CPorts* ports, int64_t* count) {
  if (count != nullptr) *count = ports != nullptr ? std::ssize(ports->list()) : 0;
  return ports != nullptr ? ports->list().data() : nullptr;
}

/// Compiling computes the graph's constants, and what fails then is the file's fault too.
Program<Cpu> compile_file(const char* path, const LoadOptions<Cpu>& options) {
  const Exported<Cpu> model = load(path, options);
  try {
    return compile(model, {.for_serving = true});
  } catch (const Error& error) {
    fail(kind_in_file(error), "compile", path, ": ", error.what());
  }
}

}  // namespace

/// Shared with each workspace that holds one of its outputs, whose names and keys are its own.
struct CModel {
  Cpu cpu;
  Program<Cpu> program;
  Keys input_names = names_of(program.inputs());
  CPorts inputs{program.inputs()};
  CPorts outputs{program.outputs()};
};

}  // namespace jagrec::detail

using jagrec::detail::error_of;
using jagrec::detail::expect_pointer;

struct jagrec_model {
  std::shared_ptr<const jagrec::detail::CModel> parts;
};

struct jagrec_workspace {
  jagrec::Workspace<> memory;
  std::shared_ptr<const jagrec::detail::CModel> model;
  std::vector<jagrec::AnyValue<>> inputs;
  std::vector<jagrec::AnyValue<>> outputs;
  std::vector<jagrec_value> c_outputs;
};

jagrec_error_kind jagrec_error_get_kind(const jagrec_error* error) {
  return error != nullptr ? error->kind : JAGREC_INTERNAL;
}

const char* jagrec_error_get_message(const jagrec_error* error) {
  return error != nullptr ? error->message.c_str() : "";
}

void jagrec_error_free(jagrec_error* error) {
  if (error != jagrec::detail::out_of_memory()) delete error;
}

jagrec_error* jagrec_model_load(const char* path, const jagrec_load_options* options, jagrec_model** model) {
  return error_of([&] {
    expect_pointer("jagrec_model_load", "a place for the model", static_cast<const void*>(model));
    *model = nullptr;
    expect_pointer("jagrec_model_load", "a path", path);
    const jagrec_load_options given = options != nullptr ? *options : jagrec_load_options{};
    const jagrec::Cpu cpu({.threads = given.threads == 0 ? 1 : given.threads});
    const jagrec::LoadOptions<> loading{
        .copy_weights = given.map_weights == 0, .backend = cpu, .verify_weights = given.skip_verification == 0};
    std::shared_ptr<const jagrec::detail::CModel> parts(
        new jagrec::detail::CModel{cpu, jagrec::detail::compile_file(path, loading)});
    *model = new jagrec_model{std::move(parts)};
  });
}

void jagrec_model_free(jagrec_model* model) { delete model; }

const jagrec_port* jagrec_model_inputs(const jagrec_model* model, int64_t* count) {
  return jagrec::detail::listed(model != nullptr ? &model->parts->inputs : nullptr, count);
}

const jagrec_port* jagrec_model_outputs(const jagrec_model* model, int64_t* count) {
  return jagrec::detail::listed(model != nullptr ? &model->parts->outputs : nullptr, count);
}

jagrec_error* jagrec_workspace_create(jagrec_workspace** workspace) {
  return error_of([&] {
    expect_pointer("jagrec_workspace_create", "a place for the workspace", static_cast<const void*>(workspace));
    *workspace = nullptr;
    *workspace = new jagrec_workspace();
  });
}

void jagrec_workspace_free(jagrec_workspace* workspace) { delete workspace; }

jagrec_error* jagrec_model_run(const jagrec_model* model, jagrec_workspace* workspace, const jagrec_value* inputs,
                               int64_t input_count, const jagrec_value** outputs) {
  return error_of([&] {
    constexpr std::string_view function = "jagrec_model_run";
    expect_pointer(function, "a place for the outputs", static_cast<const void*>(outputs));
    *outputs = nullptr;
    expect_pointer(function, "a model", model);
    expect_pointer(function, "a workspace", workspace);
    if (input_count > 0) expect_pointer(function, "inputs", inputs);
    const jagrec::detail::CModel& parts = *model->parts;

    workspace->inputs.assign(parts.program.inputs().size(), {});
    for (int64_t i = 0; i < input_count; ++i) {
      expect_pointer(function, "a name for each input", inputs[i].name);
      const jagrec::Index port = parts.input_names.index_of(inputs[i].name, "run");
      if (workspace->inputs[port].values().type().present()) {
        jagrec::detail::fail("run", "expected each input once, got ", inputs[i].name, " again");
      }
      workspace->inputs[port] = jagrec::detail::from_c(inputs[i], parts.program.inputs()[port], parts.cpu);
    }
    workspace->outputs.resize(parts.program.outputs().size());
    parts.program.run(workspace->memory, workspace->inputs, workspace->outputs);

    if (workspace->model != model->parts) workspace->model = model->parts;
    workspace->c_outputs.resize(workspace->outputs.size());
    for (std::size_t i = 0; i < workspace->outputs.size(); ++i) {
      workspace->c_outputs[i] = jagrec::detail::to_c(workspace->outputs[i], parts.outputs.list()[i]);
    }
    *outputs = workspace->c_outputs.data();
  });
}
