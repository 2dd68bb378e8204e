#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/cpu.hpp"
#include "jagrec/io/json.hpp"
#include "jagrec/ops/primitives.hpp"
#include "jagrec/pt2/schema.hpp"
#include "jagrec/pt2/zip.hpp"

namespace jagrec::detail::pt2 {

struct WeightOptions {
  bool copies = false;
  bool verifies = true;
  /// Taken in place of the archive's own.
  Dict<AnyTensor<Cpu>> replacements{};
};

/// What `torch.export.save` wrote: a program as JSON, and its tensors as raw bytes. It reads no pickle.
///
/// `jagrec.export` traces a wrapper of the model, and leaves the weights out, to stream them later. It says so in
/// extra/jagrec.json, which has the wrapper's `prefix` to every path, and the model's own `signature`.
class Archive {
 public:
  Archive(const std::filesystem::path& path, WeightOptions options) : zip_(path), options_(std::move(options)) {
    expect_readable_format();
    program_ = read_json("models/model.json");
    const Attribute& version = program_["schema_version"];
    if (version["major"].integer() != schema_major_version) {
      fail("schema_version", "expected ", schema_major_version, ".x, got ", version["major"], '.', version["minor"],
           "; export the model with a PyTorch that writes that, such as 2.14");
    }
    if (zip_.contains("extra/jagrec.json")) wrapper_ = read_json("extra/jagrec.json");
    for (const char* kind : {"weights", "constants"}) {
      const Attribute listed = read_json(text("data/", kind, "/model_", kind, "_config.json"));
      for (const auto& [name, payload] : listed["config"].record()) {
        payloads_[own_path(name)] = {text("data/", kind, '/', payload["path_name"].string()), payload};
      }
    }
  }

  /// An ExportedProgram.
  const Attribute& program() const { return program_; }

  bool is_from_jagrec_export() const { return !wrapper_.is_null(); }

  /// The model's ModuleCallSignature.
  Attribute signature() const {
    if (is_from_jagrec_export()) return wrapper_["signature"];
    const Attribute::List calls = program_["graph_module"]["module_call_graph"].list();
    if (calls.empty()) fail("module_call_graph", "expected the model's signature, got none");
    return calls.front()["signature"];
  }

  /// A path within the model, from one within the module that was traced.
  std::string own_path(const std::string& path) const {
    if (!is_from_jagrec_export()) return path;
    const std::string& prefix = wrapper_["prefix"].string();
    return text(path, '.') == prefix ? "" : path.substr(path.starts_with(prefix) ? prefix.size() : 0);
  }

  /// A parameter, a buffer or a constant. Tied ones give the same tensor.
  AnyTensor<Cpu> tensor(const std::string& path) try {
    const auto found = payloads_.find(path);
    if (found == payloads_.end()) fail("", "expected it in the archive, got none");
    const auto& [entry, config] = found->second;
    const bool is_replaced = options_.replacements.contains(path);
    if (config["use_pickle"].boolean()) fail("", "expected a plain tensor, got an object that only pickle can read");
    const TensorType type = type_of(config["tensor_meta"]);
    if (type.shape.numel() == dynamic) fail("", "expected fixed sizes, got ", type);
    if (is_replaced) {
      const AnyTensor<Cpu>& given = options_.replacements[path];
      if (given.type() != type) fail("", "expected ", type, " in its place, got ", given.type());
      return given.contiguous();
    }
    const ZipFile::Entry stored = zip_.find(entry);
    AnyTensor<Cpu>& tensor = tensors_[stored.size == 0 ? path : text(entry, ' ', config["tensor_meta"])];
    if (!tensor.type().present()) tensor = read_tensor(stored, type, config["tensor_meta"]);
    return tensor;
  } catch (const Error& error) {
    fail(kind_in_file(error), path, error.what());
  }

  /// The JSON that TorchRec keeps in each `ir_metadata` buffer, by its module's path.
  Dict<std::string> module_metadata() const {
    constexpr std::string_view buffer = ".ir_metadata";
    std::vector<std::string> modules;
    std::vector<std::string> texts;
    Index bytes = 0;
    for (const auto& [path, payload] : payloads_) {
      if (!text('.', path).ends_with(buffer)) continue;
      modules.push_back(path.substr(0, std::max(path.size(), buffer.size()) - buffer.size()));
      bytes += std::ssize(texts.emplace_back(zip_.read_text(payload.entry)));
      expect_at_most("ir_metadata", max_json_bytes, "bytes in all", bytes);
    }
    return {std::move(modules), std::move(texts)};
  }

 private:
  struct Payload {
    std::string entry;
    Attribute config;
  };

  Attribute read_json(const std::string& name) const {
    const std::string json = zip_.read_text(name);
    return on_behalf_of(name, [&] { return parse_json(json); });
  }

  void expect_readable_format() const {
    if (zip_.contains("data.pkl")) {
      fail("archive", "expected what torch.export.save writes, got what torch.save or torch.jit.save does");
    }
    if (zip_.contains("serialized_exported_program.json") || zip_.contains("data/weights/model.pt")) {
      fail("archive", "expected raw weights, got an older PyTorch's pickle of them; export it again with a newer one");
    }
    if (!zip_.contains("archive_format") || zip_.read_text("archive_format") != "pt2") {
      fail("archive", "expected a .pt2 archive, got another zip file");
    }
    if (const std::string version = zip_.read_text("archive_version"); version != "0") {
      fail("archive_version", "expected 0, got ", version.substr(0, 20), "; a newer jagrec may read it");
    }
    if (zip_.contains("byteorder") && zip_.read_text("byteorder") != "little") {
      fail("byteorder", "expected an archive from a little-endian machine");
    }
  }

  AnyTensor<Cpu> read_tensor(const ZipFile::Entry& entry, const TensorType& type, const Attribute& meta) {
    if (type.bytes() == 0) return AnyTensor<Cpu>::empty(type);
    if (entry.size == 0 && is_from_jagrec_export()) return deferred_tensor<Cpu>(type, zero_initializer());
    if (entry.size == 0) {
      fail("", "expected its elements, got none, as from a model on the meta device; give them as the option weights");
    }
    const Attribute::List steps = meta["strides"].list();
    if (std::ssize(steps) != type.shape.rank()) fail("strides", "expected one for each axis of ", type);
    Strides strides{};
    Index span = 1;
    for (int axis = type.shape.rank() - 1; axis >= 0; --axis) {
      const Index step = steps[axis]["as_int"].integer();
      span = checked_add(span, checked_mul(type.shape[axis] - 1, step));
      strides.add_axis(type.shape[axis], step);
    }
    const Index element = size_of(type.dtype);
    const Index first = meta["storage_offset"]["as_int"].integer();
    if (checked_add(first, span) * element > entry.size) {
      fail(entry.name, "expected the ", (first + span) * element, " bytes of ", type, ", got ", entry.size);
    }
    // Tensors may overlap, or repeat their elements, so a few bytes could otherwise ask for any amount of memory.
    constexpr Index spare_bytes = Index{64} << 20;
    tensor_bytes_ += type.bytes();
    expect_at_most("archive", 4 * zip_.file().size() + spare_bytes, "bytes in its tensors", tensor_bytes_);
    if (options_.verifies && verified_.insert(entry.start).second) zip_.verify(entry);

    const AnyTensor<Cpu> stored = read_elements(entry.start + first * element, {type.dtype, {span}});
    TensorState state = state_of(stored);
    state.type = type;
    if (strides.is_contiguous()) return {state, {}};
    AnyTensor<Cpu> packed = AnyTensor<Cpu>::empty(type);
    copy_strided(Cpu{}, {state.address, state_of(packed).address, strides, /*writes_strided=*/false, type.shape.numel(),
                         element});
    return packed;
  }

  /// Mapped, unless they are to be copied, or another program has zipped them without aligning them.
  AnyTensor<Cpu> read_elements(Index start, const TensorType& type) {
    if (options_.copies || start % size_of(type.dtype) != 0) {
      AnyTensor<Cpu> copy = AnyTensor<Cpu>::empty(type);
      zip_.file().read(start, type.bytes(), state_of(copy).address);
      return copy;
    }
    if (!mapping_) mapping_ = zip_.file().map(/*is_writable=*/true);
    void* const address = static_cast<std::byte*>(mapping_.get()) + start;
    return {{.type = type, .address = address, .owner = mapping_, .storage = Storage::private_mapping}, {}};
  }

  ZipFile zip_;
  WeightOptions options_;
  Attribute program_;
  Attribute wrapper_;
  std::map<std::string, Payload> payloads_;
  std::map<std::string, AnyTensor<Cpu>> tensors_;
  std::set<Index> verified_;
  Index tensor_bytes_ = 0;
  std::shared_ptr<void> mapping_;
};

}  // namespace jagrec::detail::pt2
