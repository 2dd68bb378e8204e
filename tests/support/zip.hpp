#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>

namespace test {

/// The entries of an uncompressed zip file, to be changed and written again. It writes no checksums, as PyTorch may
/// not.
struct ZipParts {
  /// By their names under the archive's one folder.
  std::map<std::string, std::string> entries;

  /// Takes what it can of a file that is damaged.
  explicit ZipParts(std::string_view file) {
    const auto number = [&](std::size_t at, std::size_t bytes) {
      std::size_t value = 0;
      if (at + bytes <= file.size()) std::memcpy(&value, file.data() + at, bytes);
      return value;
    };
    for (auto at = file.find("PK\1\2"); at < file.size() && at + 46 <= file.size(); at = file.find("PK\1\2", at + 1)) {
      const std::string_view path = file.substr(at + 46, number(at + 28, 2));
      const std::size_t header = number(at + 42, 4);
      const std::size_t start = header + 30 + number(header + 26, 2) + number(header + 28, 2);
      if (start > file.size()) continue;
      entries.emplace(path.substr(path.find('/') + 1), file.substr(start, number(at + 24, 4)));
    }
  }

  /// Replaces the first `old` in an entry. Throws if there is none.
  ZipParts& replace(const std::string& name, std::string_view old, std::string_view with) {
    std::string& entry = entries.at(name);
    entry.replace(entry.find(old), old.size(), with);
    return *this;
  }

  /// With a `start`, the bytes from there on of a Zip64 file whose entries are that far in.
  std::string bytes(std::uint64_t start = 0, int method = 0) const {
    const auto put = [](std::uint64_t value, std::size_t bytes) {
      return std::string(reinterpret_cast<const char*>(&value), bytes);
    };
    const bool is_wide = start > 0;
    std::string file;
    std::string directory;
    for (const auto& [name, contents] : entries) {
      const std::string path = "a/" + name;
      const std::uint64_t header = start + file.size();
      const std::string shared = put(0, 4) + put(method, 2) + put(0, 8) + put(contents.size(), 4) +
                                 put(contents.size(), 4) + put(path.size(), 2);
      const std::string wide = is_wide ? put(1, 2) + put(8, 2) + put(header, 8) : "";
      file.append("PK\3\4").append(shared).append(put(0, 2)).append(path).append(contents);
      directory.append("PK\1\2").append(put(0, 2)).append(shared).append(put(wide.size(), 2)).append(10, '\0');
      directory.append(put(is_wide ? ~0U : header, 4)).append(path).append(wide);
    }
    const std::uint64_t listed = start + file.size();
    file += directory;
    if (is_wide) {
      file += "PK\6\6" + put(44, 8) + std::string(28, '\0') + put(directory.size(), 8) + put(listed, 8);
      file += "PK\6\7" + put(0, 4) + put(listed + directory.size(), 8) + put(1, 4);
    }
    return file + "PK\5\6" + put(0, 8) + put(directory.size(), 4) + put(is_wide ? ~0U : listed, 4) + put(0, 2);
  }
};

}  // namespace test
