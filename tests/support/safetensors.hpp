#pragma once

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

#include "tests/support/files.hpp"

namespace test {

/// The bytes of a safetensors file in two parts, so that a test can edit its header.
struct SafetensorsParts {
  explicit SafetensorsParts(const std::string& bytes) {
    std::uint64_t size = 0;
    std::memcpy(&size, bytes.data(), sizeof size);
    header = nlohmann::json::parse(bytes.substr(sizeof size, size));
    data = bytes.substr(sizeof size + size);
  }

  /// As the first release wrote it.
  SafetensorsParts& drop_checksums() {
    for (const char* entry : {"jagrec.header_checksum", "jagrec.tensor_checksums", "jagrec.manifest_checksum"}) {
      header["__metadata__"].erase(entry);
    }
    return *this;
  }

  std::string with_header(const std::string& json) const {
    const std::uint64_t size = json.size();
    return std::string(reinterpret_cast<const char*>(&size), sizeof size) + json + data;
  }

  std::string bytes() const { return with_header(header.dump()); }

  nlohmann::json header;
  std::string data;
};

/// Overwrites a file in place, as `cp` does.
inline void overwrite_file(const std::filesystem::path& path, const std::string& contents) {
  std::ofstream(path, std::ios::binary) << contents;
}

}  // namespace test
