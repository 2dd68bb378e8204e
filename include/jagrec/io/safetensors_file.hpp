#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "jagrec/io/safetensors.hpp"

namespace jagrec::detail {

/// What a header says of one tensor.
struct StoredTensor {
  std::string name;
  /// Absent if a tensor cannot have this type, as for FP8, or nine dimensions.
  TensorType type;
  /// The type in the file's own words, such as `BOOL[2, 3]`, if `type` is absent.
  std::string other_type;
  Index begin = 0;
  Index end = 0;
  /// Empty in a file without checksums.
  std::string checksum{};
};

/// Throws unless `actual` is the sum that was stored with `what`, or none was.
inline void expect_checksum(std::string_view what, std::string_view stored, std::string_view actual) {
  if (stored.empty() || stored == actual) return;
  fail(what, "expected the checksum ", stored, ", got ", actual,
       "; the file is damaged, or was edited after it was saved");
}

/// An open safetensors file. Its header has been read and checked, against its checksum too if it has one.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path, Storage mapped_as = Storage::private_mapping)
      : file_(path), mapped_as_(mapped_as) {
    const std::string bytes = read_header();
    data_start_ = std::ssize(bytes);
    const Attribute header = parse_json(std::string_view(bytes).substr(header_size_bytes));
    if (header.record().contains(metadata_entry) && !header[metadata_entry].is_null()) read_metadata(header);
    // Either entry will do, so that damage to one's name does not make the file pass for one without checksums.
    const bool has_checksums = metadata_.contains(header_checksum_entry) || metadata_.contains(checksums_entry);
    if (has_checksums) verify_header(bytes);
    read_entries(header.record());
    if (has_checksums) assign_checksums();
    is_written_by_jagrec_ = bytes.find(jagrec_entry_start) != std::string::npos;
  }

  const Dict<std::string>& metadata() const { return metadata_; }

  /// In the order of their bytes, with the padding.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  const StoredTensor& operator[](std::string_view name) const { return tensors_[names_.index_of(name, "tensors")]; }

  bool is_written_by_jagrec() const { return is_written_by_jagrec_; }

  /// Reads the tensor, and throws if it has a checksum that does not match.
  void verify(const StoredTensor& tensor) const {
    if (!tensor.checksum.empty()) read(tensor, nullptr, /*verifies=*/true);
  }

  /// A view, which keeps the file's mapping alive; or a copy, if another writer left the tensor unaligned.
  AnyTensor<Cpu> map(const StoredTensor& tensor) {
    expect_known_type(tensor);
    if ((data_start_ + tensor.begin) % size_of(tensor.type.dtype) != 0) return copy(tensor, /*verifies=*/false, Cpu{});
    if (!mapping_) mapping_ = file_.map(mapped_as_ == Storage::private_mapping);
    void* const address = static_cast<std::byte*>(mapping_.get()) + data_start_ + tensor.begin;
    return {{.type = tensor.type, .address = address, .owner = mapping_, .storage = mapped_as_}, {}};
  }

  /// A tensor that does not depend on the file.
  template <Eager B>
  AnyTensor<B> copy(const StoredTensor& tensor, bool verifies, const B& backend) const {
    if constexpr (Queued<B>) {
      return transfer(copy(tensor, verifies, Cpu{}), backend);
    } else {
      expect_known_type(tensor);
      AnyTensor<B> elements = AnyTensor<B>::empty(tensor.type, backend);
      read(tensor, ref_of(elements).template data<std::byte>(), verifies);
      return elements;
    }
  }

  /// To `destination` on the host, or if that is null only to check it. Each piece is summed while it is in cache.
  void read(const StoredTensor& tensor, std::byte* destination, bool verifies) const {
    constexpr Index piece = Index{256} << 10;
    const Index size = tensor.end - tensor.begin;
    std::vector<std::byte> buffer(destination == nullptr ? std::min(size, piece) : 0);
    verifies = verifies && !tensor.checksum.empty();
    Checksum sum;
    for (Index done = 0; done < size; done += piece) {
      std::byte* const bytes = destination == nullptr ? buffer.data() : destination + done;
      file_.read(data_start_ + tensor.begin + done, std::min(piece, size - done), bytes);
      if (verifies) sum.add(bytes, std::min(piece, size - done));
    }
    if (verifies) expect_checksum(tensor.name, tensor.checksum, sum.hex());
  }

 private:
  /// jagrec sorts an entry's fields by name. Python's writers, and PyTorch's, begin with the dtype.
  static constexpr std::string_view jagrec_entry_start = R"(":{"data_offsets":[)";

  /// With the size that comes before it.
  std::string read_header() const {
    const std::string start = file_.read_text(std::min<Index>(file_.size(), 64));
    const std::size_t brace = start.find_first_not_of(" \t\r\n", header_size_bytes);
    std::int64_t size = 0;
    if (brace != std::string::npos && start[brace] == '{') std::memcpy(&size, start.data(), header_size_bytes);
    if (size < 2) fail("header", "expected a safetensors file, got ", describe_other_format(start));
    expect_at_most("header", max_json_bytes, "bytes", size);
    if (header_size_bytes + size > file_.size()) {
      fail("header", "expected ", header_size_bytes + size, " bytes, got ", file_.size(), "; the file is cut short");
    }
    return file_.read_text(header_size_bytes + size);
  }

  /// What is most often given in place of a safetensors file.
  static std::string_view describe_other_format(std::string_view start) {
    if (start.empty()) return "an empty file";
    if (start.starts_with("PK\3\4")) {
      return "a zip file, as torch.save writes; use safetensors.torch.save_file, or for a .pt2 archive load_pt2";
    }
    if (start.starts_with("version https://git-lfs")) return "a Git LFS pointer; run git lfs pull";
    return "something else";
  }

  void read_metadata(const Attribute& header) try {
    const Attribute::Record& fields = header[metadata_entry].record();
    metadata_ = {fields.keys(), from_attribute<std::vector<std::string>>(Attribute(fields.values()))};
  } catch (const Error& error) {
    fail(kind_in_file(error), metadata_entry, error.what());
  }

  void verify_header(std::string bytes) const {
    const std::size_t place = place_of_checksums(bytes, header_checksum_entry);
    if (place == std::string::npos || !metadata_.contains(checksums_entry)) {
      fail("header", "expected both ", header_checksum_entry, " and ", checksums_entry, "; the file is damaged");
    }
    const std::string stored = bytes.substr(place, Checksum::digits);
    expect_checksum("header", stored, checksum_of(bytes.replace(place, stored.size(), stored.size(), '0')));
  }

  [[gnu::cold]] void read_entries(const Attribute::Record& header) {
    std::multimap<std::pair<Index, Index>, StoredTensor> by_range;
    for (const auto& [name, entry] : header) {
      if (name == metadata_entry) continue;
      try {
        StoredTensor tensor = read_entry(name, entry);
        const std::pair range(tensor.begin, tensor.end);
        by_range.emplace(range, std::move(tensor));
      } catch (const Error& error) {
        fail(kind_in_file(error), name, error.what());
      }
    }
    for (auto& entry : by_range) tensors_.push_back(std::move(entry.second));
    std::vector<std::string> names;
    Index covered = 0;
    const auto expect_next_at = [&](Index begin) {
      if (begin != covered) fail("data", "expected tensors end to end, got a gap or an overlap at byte ", covered);
    };
    for (const StoredTensor& tensor : tensors_) {
      expect_next_at(tensor.begin);
      covered = tensor.end;
      names.push_back(tensor.name);
    }
    expect_next_at(file_.size() - data_start_);
    names_ = std::move(names);
  }

  StoredTensor read_entry(const std::string& name, const Attribute& entry) const {
    const std::string& dtype = entry["dtype"].string();
    const auto sizes = from_attribute<std::vector<Index>>(entry["shape"]);
    const auto range = from_attribute<std::vector<Index>>(entry["data_offsets"]);
    if (range.size() != 2 || range[0] < 0 || range[1] < range[0]) {
      fail("data_offsets", "expected a range of bytes, got ", entry["data_offsets"]);
    }
    if (range[1] > file_.size() - data_start_) {
      fail("data_offsets", "expected ", range[1], " bytes of data, got ", file_.size() - data_start_,
           "; the file is cut short");
    }
    if (dtype.empty() || !safetensors_dtypes().contains(dtype) || sizes.size() > Shape::rank_limit) {
      return {name, {}, text(dtype, entry["shape"]), range[0], range[1]};
    }
    const TensorType type{static_cast<DType>(safetensors_dtypes().index_of(dtype)), Shape(sizes)};
    if (type.shape.numel() == dynamic) fail("type", "expected a dtype and sizes, got ", type);
    if (range[1] - range[0] != type.bytes()) {
      fail("data_offsets", "expected a range of ", type.bytes(), " bytes, got ", entry["data_offsets"]);
    }
    return {name, type, "", range[0], range[1]};
  }

  void assign_checksums() {
    const std::string& sums = metadata_[checksums_entry];
    if (sums.size() != tensors_.size() * Checksum::digits) {
      fail(checksums_entry, "expected a checksum for each of ", tensors_.size(), " tensors, got ", sums.size(),
           " digits");
    }
    for (std::size_t i = 0; i < tensors_.size(); ++i) {
      tensors_[i].checksum = sums.substr(i * Checksum::digits, Checksum::digits);
    }
  }

  static void expect_known_type(const StoredTensor& tensor) {
    if (tensor.type.present()) return;
    fail(tensor.name, "expected floats, I32, I64, I8, U8 or BOOL in up to ", Shape::rank_limit, " dimensions, got ",
         tensor.other_type);
  }

  InputFile file_;
  Storage mapped_as_;
  std::shared_ptr<void> mapping_;
  Index data_start_ = 0;
  Dict<std::string> metadata_;
  std::vector<StoredTensor> tensors_;
  Keys names_;
  bool is_written_by_jagrec_ = false;
};

}  // namespace jagrec::detail
