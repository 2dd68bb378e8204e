#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "jagrec/io/file.hpp"
#include "jagrec/io/limits.hpp"

// As much of the zip format as PyTorch writes: uncompressed entries, with or without Zip64. No library is used, since
// PyPI has none with headers for the wheel to build on, and an entry that is mapped in place needs none of their
// codecs.
namespace jagrec::detail::pt2 {

/// Zip's CRC-32, continued from `crc`, eight bytes at a time.
inline std::uint32_t extend_crc32(std::uint32_t crc, std::string_view bytes) {
  static const auto tables = [] {
    std::array<std::array<std::uint32_t, 256>, 8> made{};
    for (std::uint32_t byte = 0; byte < 256; ++byte) {
      std::uint32_t rest = byte;
      for (auto& table : made) {
        for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1U) ^ ((rest & 1U) != 0 ? 0xEDB88320U : 0);
        table[byte] = rest;
      }
    }
    return made;
  }();
  const std::uint32_t* table[8];
  for (std::size_t i = 0; i < 8; ++i) table[i] = tables[i].data();
  const char* next = bytes.data();
  const char* const end = next + bytes.size();
  crc = ~crc;
  for (std::uint64_t word = 0; end - next >= 8; next += 8) {
    std::memcpy(&word, next, sizeof word);
    word ^= crc;
    crc = table[7][word & 255U] ^ table[6][word >> 8U & 255U] ^ table[5][word >> 16U & 255U] ^
          table[4][word >> 24U & 255U] ^ table[3][word >> 32U & 255U] ^ table[2][word >> 40U & 255U] ^
          table[1][word >> 48U & 255U] ^ table[0][word >> 56U];
  }
  for (; next != end; ++next) crc = (crc >> 8U) ^ table[0][(crc ^ static_cast<unsigned char>(*next)) & 255U];
  return ~crc;
}

/// An open zip file. Its entries are named without the one folder in which PyTorch puts them all.
class ZipFile {
 public:
  struct Entry {
    std::string name;
    Index start;  // Of its bytes in the file.
    Index size;
    std::uint32_t crc;
  };

  explicit ZipFile(const std::filesystem::path& path) : file_(path) {
    const std::string directory = read_directory();
    for (std::string_view rest = directory; !rest.empty();) rest.remove_prefix(read_listing(rest));
  }

  bool contains(const std::string& name) const { return listings_.contains(name); }

  Entry find(const std::string& name) const {
    const auto found = listings_.find(name);
    if (found == listings_.end()) fail("zip", "expected an entry named ", name, ", got none");
    const Listing& listing = found->second;
    if (listing.is_encoded) {
      fail(name, "expected an entry as PyTorch stores it, got a compressed or encrypted one; zip it again with zip -0");
    }
    constexpr Index header_bytes = 30;
    const std::string header = read_range(listing.header, header_bytes);
    if (!header.starts_with("PK\3\4")) reject_damage(text("the header of ", name));
    const Index start = listing.header + header_bytes + field(header, 26, 2) + field(header, 28, 2);
    expect_in_file(start, listing.size);
    return {name, start, listing.size, listing.crc};
  }

  /// A whole entry, checked.
  std::string read_text(const std::string& name) const {
    const Entry entry = find(name);
    expect_at_most(name, max_json_bytes, "bytes", entry.size);
    std::string bytes = read_range(entry.start, entry.size);
    expect_crc(entry, extend_crc32(0, bytes));
    return bytes;
  }

  /// Reads the entry a piece at a time, and throws unless it has its checksum.
  void verify(const Entry& entry) const {
    constexpr Index piece = Index{256} << 10;
    std::uint32_t crc = 0;
    for (Index done = 0; done < entry.size; done += piece) {
      crc = extend_crc32(crc, read_range(entry.start + done, std::min(piece, entry.size - done)));
    }
    expect_crc(entry, crc);
  }

  const InputFile& file() const { return file_; }

 private:
  struct Listing {
    Index header;
    Index size;
    std::uint32_t crc;
    bool is_encoded;
  };

  /// What a 32-bit field holds if its value is in Zip64's records.
  static constexpr Index see_zip64 = 0xFFFFFFFF;

  [[noreturn]] static void reject_damage(std::string_view what) {
    fail("zip", "cannot read ", what, "; the file is damaged or cut short");
  }

  /// A little-endian number.
  static Index field(std::string_view record, std::size_t at, std::size_t bytes) {
    Index value = 0;
    if (at + bytes <= record.size()) std::memcpy(&value, record.data() + at, bytes);
    if (at + bytes > record.size() || value < 0) reject_damage("its directory");
    return value;
  }

  /// PyTorch writes 0 where it was told not to compute checksums.
  static void expect_crc(const Entry& entry, std::uint32_t crc) {
    if (entry.crc == 0 || entry.crc == crc) return;
    fail(entry.name, "expected the CRC-32 ", entry.crc, ", got ", crc, "; the file is damaged");
  }

  void expect_in_file(Index start, Index size) const {
    if (start > file_.size() || size > file_.size() - start) reject_damage(text(size, " bytes at byte ", start));
  }

  std::string read_range(Index start, Index size) const {
    expect_in_file(start, size);
    std::string bytes(size, '\0');
    file_.read(start, size, bytes.data());
    return bytes;
  }

  std::string read_directory() const {
    if (file_.size() < 4 || read_range(0, 4) != "PK\3\4") fail("zip", "expected a .pt2 archive, got something else");
    constexpr std::size_t locator_bytes = 20;
    const Index tail_bytes = std::min<Index>(file_.size(), locator_bytes + 22 + 0xFFFF);  // With the longest comment.
    const std::string tail = read_range(file_.size() - tail_bytes, tail_bytes);
    const std::size_t end = tail.rfind("PK\5\6");
    if (end == std::string::npos) reject_damage("its directory");
    Index size = field(tail, end + 12, 4);
    Index start = field(tail, end + 16, 4);
    if (end >= locator_bytes && tail.compare(end - locator_bytes, 4, "PK\6\7") == 0) {
      const std::string end64 = read_range(field(tail, end - locator_bytes + 8, 8), 56);
      if (!end64.starts_with("PK\6\6")) reject_damage("its directory");
      size = field(end64, 40, 8);
      start = field(end64, 48, 8);
    }
    expect_at_most("zip", max_json_bytes, "bytes in its directory", size);
    return read_range(start, size);
  }

  /// Reads the directory's record at the start of `record`, and returns its length.
  std::size_t read_listing(std::string_view record) {
    constexpr Index fixed_bytes = 46;
    const Index name_bytes = field(record, 28, 2);
    const Index extra_bytes = field(record, 30, 2);
    const Index length = fixed_bytes + name_bytes + extra_bytes + field(record, 32, 2);
    if (!record.starts_with("PK\1\2") || length > std::ssize(record)) reject_damage("its directory");

    std::array<Index, 3> numbers{field(record, 24, 4), field(record, 20, 4), field(record, 42, 4)};
    std::string_view wide = zip64_fields(record.substr(fixed_bytes + name_bytes, extra_bytes));
    for (Index& number : numbers) {
      if (number != see_zip64) continue;
      number = field(wide, 0, 8);
      wide.remove_prefix(8);
    }
    const auto [size, stored_size, header] = numbers;
    const bool is_encoded = field(record, 10, 2) != 0 || field(record, 8, 2) % 2 != 0 || size != stored_size;
    const std::string_view path = record.substr(fixed_bytes, name_bytes);
    listings_.emplace(path.substr(path.find('/') + 1),
                      Listing{header, size, static_cast<std::uint32_t>(field(record, 16, 4)), is_encoded});
    return length;
  }

  static std::string_view zip64_fields(std::string_view extras) {
    while (extras.size() >= 4) {
      const std::string_view fields = extras.substr(4, field(extras, 2, 2));
      if (field(extras, 0, 2) == 1) return fields;
      extras.remove_prefix(4 + fields.size());
    }
    return {};
  }

  InputFile file_;
  std::map<std::string, Listing> listings_;
};

}  // namespace jagrec::detail::pt2
