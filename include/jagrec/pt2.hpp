#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/interop/leaf_table.hpp"
#include "jagrec/pt2/importer.hpp"
#include "jagrec/serve.hpp"

// Opens what `torch.export.save` wrote, with no Python, LibTorch or pickle. It is compiled in each file that includes
// it, even with the compiled library, so include it in one.
namespace jagrec {

/// One call of an op in a .pt2 archive, for a lowering to read. Arguments have their names in the op's schema, and one
/// that has its default value is not stored. Each accessor throws if the argument is missing, or of another kind.
class TorchCall {
 public:
  using Value = AnyTensor<Traced<Cpu>>;

  explicit TorchCall(detail::pt2::Call& call) : call_(&call) {}

  /// Whether the argument is there, and not None.
  bool has(const std::string& name) const { return call_->has(name); }

  /// A traced tensor, on which the library's functions work: `call.tensor("x").as<float>() * 2`.
  Value tensor(const std::string& name) const { return call_->tensor(name).traced(); }

  /// A list of them. A None in it is an absent tensor.
  std::vector<Value> tensors(const std::string& name) const {
    std::vector<Value> list;
    for (const detail::pt2::Value& item : call_->tensors(name))
      list.push_back(item.present() ? item.traced() : Value());
    return list;
  }

  /// An int or a SymInt; a list of those.
  Dim size(const std::string& name) const { return call_->position(name); }
  std::vector<Dim> sizes(const std::string& name) const { return call_->size_list(name); }

  /// A float, an int or a bool that does not depend on the inputs.
  double number(const std::string& name) const {
    call_->argument(name);
    return call_->number(name, 0);
  }

  std::string string(const std::string& name) const { return call_->argument(name)["as_string"].string(); }

  /// For the functions that make a tensor from nothing, such as `arange`.
  const Traced<Cpu>& backend() const { return call_->draft().backend(); }

 private:
  detail::pt2::Call* call_;
};

/// Records what an op computes, with the library's functions or an op of your own, and returns each of its results.
using Lowering = std::function<std::vector<TorchCall::Value>(const TorchCall&)>;

struct Pt2Options {
  /// Your lowerings, by an op's name, such as "acme.clip", or that of one overload, "acme.clip.default". They come
  /// before the library's.
  std::map<std::string, Lowering> lowerings{};
  /// Taken in place of the archive's weights of the same paths, which a model from the meta device lacks. It may be
  /// what `read_state_dict` gave.
  Dict<AnyTensor<Cpu>> weights{};
  /// As for `load`. The checksums are the zip file's.
  bool copy_weights = false;
  bool verify_weights = true;
  /// The modules that an archive may have as opaque ops. Add your own to it.
  LeafTable<Cpu> leaves = builtin_leaves();
};

/// Reads an archive as a model that can be compiled or saved. The modules that TorchRec's `encapsulate_ir_modules` made
/// opaque become leaf modules again. Unless they are copied, the weights are mapped as by `load`.
///
/// Throws, naming the file, if it is damaged or of another schema than 8.x. If it has ops with no lowering, the error
/// lists them all, each with its module's path and its source line.
inline Exported<Cpu> load_pt2(const std::filesystem::path& path, const Pt2Options& options = {}) {
  namespace pt2 = detail::pt2;
  pt2::Importer::OwnRules rules;
  for (const auto& [op, lowering] : options.lowerings) {
    if (op.find('.') == std::string::npos || op.find(':') != std::string::npos || op.starts_with("torch.ops.")) {
      detail::fail("load_pt2", "expected an op's name in the form acme.clip or acme.clip.default, got ", op);
    }
    rules[op] = [lowering = lowering](pt2::Call& call) {
      pt2::Values results;
      for (const TorchCall::Value& result : lowering(TorchCall(call))) results.push_back(call.draft().value_of(result));
      return pt2::Results(results);
    };
  }
  try {
    pt2::Archive archive(path, {options.copy_weights, options.verify_weights, options.weights});
    return pt2::Importer(archive, builtin_ops<Cpu>(), options.leaves, std::move(rules)).run();
  } catch (const Error& error) {
    constexpr std::size_t longest_cause = 100'000;  // It may quote the file.
    detail::fail(detail::kind_in_file(error), "load_pt2", path.string(), ": ",
                 std::string_view(error.what()).substr(0, longest_cause));
  }
}

}  // namespace jagrec
