#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/dict.hpp"
#include "jagrec/core/function_ref.hpp"
#include "jagrec/io/file.hpp"
#include "jagrec/io/json.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec::detail {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// A safetensors file: the size of a JSON header in 8 bytes, the header, then the tensors' bytes with no gaps.
struct Safetensors {
  Dict<AnyTensor<Cpu>> tensors{};
  Dict<std::string> metadata{};
};

/// What the format calls each DType.
inline const Keys& safetensors_dtypes() {
  static const Keys names{"", "F32", "F64", "F16", "BF16", "I32", "I64", "U8"};
  return names;
}

inline bool is_known_dtype(std::string_view name) { return !name.empty() && safetensors_dtypes().contains(name); }

inline constexpr std::string_view metadata_entry = "__metadata__";
inline constexpr std::string_view padding_prefix = "__padding__.";

struct SafetensorsEntry {
  std::string dtype{};
  Shape shape{};
  std::vector<Index> data_offsets{};
  JAGREC_FIELDS(dtype, shape, data_offsets)
};

using WriteBytes = FunctionRef<void(const void* data, Index bytes)>;

template <Eager B>
void write_elements(const std::string& name, const AnyTensor<B>& tensor, WriteBytes write) {
  if (tensor.is_deferred()) fail(name, "expected elements, got a deferred tensor; materialize it first");
  const AnyTensor<Cpu> packed = transfer(tensor, Cpu{}).contiguous();
  write(state_of(packed).address, tensor.type().bytes());
}

/// `write_tensor(i, write)` gives the bytes of each tensor in turn, in as many pieces as it likes. Every tensor starts
/// on a multiple of `alignment`, up to a cache line. The format allows no gaps, so padding tensors fill them.
inline void write_safetensors(const Dict<TensorType>& types, const Dict<std::string>& fields,
                              const std::filesystem::path& path, FunctionRef<void(Index, WriteBytes)> write_tensor,
                              Index alignment = cache_line_bytes) {
  const auto padding_after = [&](Index size) { return -size & (alignment - 1); };
  Attribute::List metadata;
  for (const std::string& value : fields.values()) metadata.emplace_back(value);
  std::vector<std::string> names{std::string(metadata_entry)};
  Attribute::List entries{Attribute(Attribute::Record(fields.keys(), std::move(metadata)))};
  Index end = 0;
  const auto add_entry = [&](std::string name, const TensorType& type) {
    const Index begin = std::exchange(end, end + type.bytes());
    names.push_back(std::move(name));
    entries.push_back(
        to_attribute(SafetensorsEntry{safetensors_dtypes()[static_cast<Index>(type.dtype)], type.shape, {begin, end}}));
  };
  for (const auto& [name, type] : types) {
    if (name == metadata_entry || name.starts_with(padding_prefix))
      fail("safetensors", "the name ", name, " is reserved");
    add_entry(name, type);
    if (const Index size = padding_after(end); size > 0) add_entry(text(padding_prefix, end), {DType::uint8, {size}});
  }
  std::string header = write_json(Attribute(Attribute::Record(std::move(names), std::move(entries))));
  header.append(-(std::ssize(header) + 8) & (cache_line_bytes - 1), ' ');
  const std::int64_t header_size = std::ssize(header);
  expect_at_most("header", max_json_bytes, "bytes", header_size);

  AtomicFile file(path);
  file.write(&header_size, 8);
  file.write(header.data(), header_size);
  constexpr std::array<std::byte, cache_line_bytes> zeros{};
  for (Index i = 0; i < types.size(); ++i) {
    write_tensor(i, [&](const void* data, Index bytes) { file.write(data, bytes); });
    file.write(zeros.data(), padding_after(types.values()[i].bytes()));
  }
  file.commit();
}

template <Eager B>
Dict<TensorType> types_of(const Dict<AnyTensor<B>>& tensors) {
  std::vector<TensorType> types;
  for (const AnyTensor<B>& tensor : tensors.values()) types.push_back(tensor.type());
  return {tensors.keys(), std::move(types)};
}

inline void write_safetensors(const Safetensors& contents, const std::filesystem::path& path) {
  write_safetensors(types_of(contents.tensors), contents.metadata, path, [&](Index i, WriteBytes write) {
    write_elements(contents.tensors.keys()[i], contents.tensors.values()[i], write);
  });
}

/// A view of an entry's bytes in the file, which may not be aligned.
inline AnyTensor<Cpu> view_entry(const SafetensorsEntry& entry, const MappedFile& file, Index data_start) {
  if (!is_known_dtype(entry.dtype)) fail("dtype", "expected floats, I32, I64 or U8, got \"", entry.dtype, '"');
  const TensorType type{static_cast<DType>(safetensors_dtypes().index_of(entry.dtype)), entry.shape};
  if (type.shape.numel() == dynamic) fail("type", "expected a dtype and sizes, got ", type);
  const std::vector<Index>& range = entry.data_offsets;
  if (range.size() != 2 || range[0] < 0 || range[1] < range[0] || range[1] - range[0] != type.bytes()) {
    fail("data_offsets", "expected a range of ", type.bytes(), " bytes, got ", to_attribute(range));
  }
  if (range[1] > file.size - data_start) {
    fail("data_offsets", "expected ", range[1], " bytes of data, got ", file.size - data_start,
         "; the file is cut short");
  }
  return {{.type = type, .address = file.data() + data_start + range[0], .owner = file.memory}, {}};
}

/// What is most often given in place of a safetensors file.
inline std::string_view describe_other_format(const MappedFile& file) {
  const std::string_view bytes(reinterpret_cast<const char*>(file.data()), file.size);
  if (bytes.empty()) return "an empty file";
  if (bytes.starts_with("PK\3\4")) return "a zip file, as torch.save writes; use safetensors.torch.save_file";
  if (bytes.starts_with("version https://git-lfs")) return "a Git LFS pointer; run git lfs pull";
  return "something else";
}

/// Maps the file. Its tensors keep the mapping alive. One of a type that jagrec lacks, such as BOOL, is an error unless
/// it `skips_other_dtypes`.
inline Safetensors read_safetensors(const std::filesystem::path& path, bool skips_other_dtypes = false) {
  const MappedFile file = map_file(path);
  std::int64_t header_size = 0;
  if (file.size > 8) std::memcpy(&header_size, file.data(), 8);
  if (header_size < 2 || file.data()[8] != std::byte{'{'}) {
    fail("header", "expected a safetensors file, got ", describe_other_format(file));
  }
  expect_at_most("header", max_json_bytes, "bytes", header_size);
  const Index data_start = 8 + header_size;
  if (data_start > file.size)
    fail("header", "expected ", data_start, " bytes, got ", file.size, "; the file is cut short");
  const Attribute header =
      parse_json({reinterpret_cast<const char*>(file.data()) + 8, static_cast<std::size_t>(header_size)});

  Dict<std::string> metadata;
  std::vector<std::string> names;
  std::vector<AnyTensor<Cpu>> tensors;
  std::vector<Index> begins{file.size - data_start};
  std::vector<Index> ends{0};
  for (const std::string& name : header.record().keys()) {
    try {
      if (name == metadata_entry) {
        if (header[name].is_null()) continue;
        const Attribute::Record& fields = header[name].record();
        metadata = {fields.keys(), from_attribute<std::vector<std::string>>(Attribute(fields.values()))};
        continue;
      }
      auto entry = from_attribute<SafetensorsEntry>(header[name]);
      const std::vector<Index>& range = entry.data_offsets;
      const bool is_skipped = skips_other_dtypes && !is_known_dtype(entry.dtype) && range.size() == 2 &&
                              range[0] >= 0 && range[1] >= range[0];
      if (is_skipped) entry = SafetensorsEntry{"U8", Shape{range[1] - range[0]}, range};
      AnyTensor<Cpu> tensor = view_entry(entry, file, data_start);
      begins.push_back(entry.data_offsets[0]);
      ends.push_back(entry.data_offsets[1]);
      if (is_skipped || name.starts_with(padding_prefix)) continue;
      names.push_back(name);
      tensors.push_back(std::move(tensor));
    } catch (const Error& error) {
      fail(name, error.what());
    }
  }
  // The tensors tile the data if each begins where another ends, counting the data's own two ends.
  std::sort(begins.begin(), begins.end());
  std::sort(ends.begin(), ends.end());
  if (const auto end = std::mismatch(ends.begin(), ends.end(), begins.begin()).first; end != ends.end()) {
    fail("data", "expected tensors end to end, got a gap or an overlap at byte ", *end);
  }
  // Another writer may have left some unaligned. Now that none overlap, the copies are no larger than the file.
  for (AnyTensor<Cpu>& tensor : tensors) {
    if (std::bit_cast<std::uintptr_t>(state_of(tensor).address) % size_of(tensor.dtype()) != 0) tensor = tensor.clone();
  }
  return {{std::move(names), std::move(tensors)}, std::move(metadata)};
}

}  // namespace jagrec::detail
