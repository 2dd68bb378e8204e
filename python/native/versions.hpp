#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "jagrec/deploy/version_writer.hpp"
#include "models.hpp"

namespace jagrec::python {

/// A writer that gives up its folder when it is told to, since a traceback may keep the Python object alive.
class VersionWriter {
 public:
  VersionWriter(const std::filesystem::path& folder, const std::optional<std::string>& table_format) {
    const auto format = table_format ? std::optional(named<DataType>(*table_format)) : std::nullopt;
    writer_ = std::make_unique<detail::VersionWriter>(folder, format);
  }

  bool continues(const Exported<>& model) { return open().continues(model); }

  Index write(const Exported<>& model, const nb::object& chunks) {
    const nb::gil_scoped_release released;
    return open().write(model, [&](Index i, detail::WriteBytes write) {
      write_chunks(model.parameters().keys()[i], model.parameters().values()[i].type().bytes(), chunks, write);
    });
  }

  void close() { writer_.reset(); }

 private:
  detail::VersionWriter& open() {
    if (!writer_) detail::fail("DeltaWriter", "expected an open writer, got one that is closed");
    return *writer_;
  }

  std::unique_ptr<detail::VersionWriter> writer_;
};

inline std::pair<Index, std::vector<std::filesystem::path>> newest_version(const std::filesystem::path& path) {
  const detail::VersionFolder folder(path);
  if (folder.newest_base() == detail::VersionFolder::none)
    detail::fail(ErrorKind::bad_file, path.string(), "expected a base, got none");
  std::vector files{folder.base(folder.newest_base())};
  for (Index number = folder.newest_base() + 1; folder.has_delta(number); ++number) {
    files.push_back(folder.delta(number));
  }
  return {folder.newest(), std::move(files)};
}

}  // namespace jagrec::python
