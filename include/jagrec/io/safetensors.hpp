#pragma once

// Writes safetensors files: the size of a JSON header in 8 bytes, the header, then the tensors' bytes with no gaps.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/core/any_tensor.hpp"
#include "jagrec/core/dict.hpp"
#include "jagrec/core/function_ref.hpp"
#include "jagrec/io/checksum.hpp"
#include "jagrec/io/file.hpp"
#include "jagrec/io/json.hpp"
#include "jagrec/pytree/attribute_codec.hpp"

namespace jagrec::detail {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

inline constexpr Index header_size_bytes = 8;

/// What the format calls each DType.
inline const Keys& safetensors_dtypes() {
#define JAGREC_ROW(dtype, Type, name, safetensors_name) safetensors_name,
  static const Keys names{"", JAGREC_ELEMENT_TYPES(JAGREC_ROW)};
#undef JAGREC_ROW
  return names;
}

inline constexpr std::string_view metadata_entry = "__metadata__";
inline constexpr std::string_view padding_prefix = "__padding__.";
/// What the tensors of a model file's reference request begin with.
inline constexpr std::string_view reference_prefix = "__reference__.";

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

/// The checksum of the header, with its size, as it is with zeros for this entry's digits.
inline constexpr std::string_view header_checksum_entry = "jagrec.header_checksum";
/// The checksum of each tensor, padding included, one after another in the order of their bytes.
inline constexpr std::string_view checksums_entry = "jagrec.tensor_checksums";

/// Where the digits of one of those two entries begin, or `npos`. Within any other string the quotes would be escaped.
inline std::size_t place_of_checksums(std::string_view header, std::string_view entry) {
  const std::string start = text('"', entry, R"(":")");
  const std::size_t place = header.find(start);
  return place == std::string_view::npos ? place : place + start.size();
}

enum class Contents : std::uint8_t {
  /// A file for other programs to read, which has nothing but its tensors.
  plain,
  /// A file for jagrec to read back. It has checksums, and each tensor starts on a cache line. The format allows no
  /// gaps, so padding tensors fill them.
  aligned_and_checked
};

inline Index padding_after(const TensorType& type, Contents contents) {
  return contents == Contents::plain ? 0 : -type.bytes() & (cache_line_bytes - 1);
}

/// With its size before it, and zeros for any checksums.
inline std::string make_header(const Dict<TensorType>& types, const Dict<std::string>& metadata, Contents contents) {
  std::vector<std::string> names;
  Attribute::List entries;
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
    if (const Index size = padding_after(type, contents)) add_entry(text(padding_prefix, end), {DType::uint8, {size}});
  }

  std::vector<std::string> fields(metadata.keys().begin(), metadata.keys().end());
  Attribute::List values(metadata.values().begin(), metadata.values().end());
  if (contents == Contents::aligned_and_checked) {
    fields.emplace_back(header_checksum_entry);
    values.emplace_back(std::string(Checksum::digits, '0'));
    fields.emplace_back(checksums_entry);
    values.emplace_back(std::string(Checksum::digits * entries.size(), '0'));
  }
  names.emplace_back(metadata_entry);
  entries.emplace_back(Attribute::Record(std::move(fields), std::move(values)));

  std::string json = write_json(Attribute(Attribute::Record(std::move(names), std::move(entries))));
  json.append(-(std::ssize(json) + header_size_bytes) & (cache_line_bytes - 1), ' ');
  const std::int64_t size = std::ssize(json);
  expect_at_most("header", max_json_bytes, "bytes", size);
  return std::string(reinterpret_cast<const char*>(&size), header_size_bytes) + json;
}

/// `write_tensor(i, write)` gives the bytes of each tensor in turn, in as many pieces as it likes.
inline void write_safetensors(const Dict<TensorType>& types, const Dict<std::string>& metadata, Contents contents,
                              const std::filesystem::path& path, FunctionRef<void(Index, WriteBytes)> write_tensor) {
  std::string header = make_header(types, metadata, contents);
  AtomicFile file(path);
  file.write(header.data(), std::ssize(header));

  // The bytes are summed in the buffer that is written, since a count of bad ids may change at any time.
  std::vector<std::byte> buffer(Index{256} << 10);
  std::string checksums;
  Checksum sum;
  const auto write = [&](const void* data, Index bytes) {
    for (Index done = 0; done < bytes; done += std::ssize(buffer)) {
      const Index size = std::min(bytes - done, std::ssize(buffer));
      std::copy_n(static_cast<const std::byte*>(data) + done, size, buffer.begin());
      sum.add(buffer.data(), size);
      file.write(buffer.data(), size);
    }
  };
  constexpr std::array<std::byte, cache_line_bytes> zeros{};
  for (Index i = 0; i < types.size(); ++i) {
    write_tensor(i, write);
    checksums += std::exchange(sum, {}).hex();
    if (const Index size = padding_after(types.values()[i], contents)) {
      write(zeros.data(), size);
      checksums += std::exchange(sum, {}).hex();
    }
  }

  if (contents == Contents::aligned_and_checked) {
    header.replace(place_of_checksums(header, checksums_entry), checksums.size(), checksums);
    header.replace(place_of_checksums(header, header_checksum_entry), Checksum::digits, checksum_of(header));
    file.rewind();
    file.write(header.data(), std::ssize(header));
  }
  file.commit();
}

template <Eager B>
Dict<TensorType> types_of(const Dict<AnyTensor<B>>& tensors) {
  std::vector<TensorType> types;
  for (const AnyTensor<B>& tensor : tensors.values()) types.push_back(tensor.type());
  return {tensors.keys(), std::move(types)};
}

template <Eager B>
void write_safetensors(const Dict<AnyTensor<B>>& tensors, const Dict<std::string>& metadata, Contents contents,
                       const std::filesystem::path& path) {
  write_safetensors(types_of(tensors), metadata, contents, path,
                    [&](Index i, WriteBytes write) { write_elements(tensors.keys()[i], tensors.values()[i], write); });
}

}  // namespace jagrec::detail
