#pragma once

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "jagrec/io/safetensors_file.hpp"

// A folder of numbered versions of a model. Each is a base, which is a whole model file, or a delta from the one
// before.
namespace jagrec::detail {

/// What a base or a delta says of itself.
struct VersionStamp {
  static constexpr std::string_view entry = "jagrec.version";
  static constexpr Index current_format = 1;
  /// Far below where adding 1, or a conversion of the time, would overflow.
  static constexpr Index most = Index{1} << 53;

  Index format_version = current_format;
  Index number = 0;
  /// Random, so that no other folder has it.
  std::string id{};
  /// The id of the version before a delta. Empty for a base.
  std::string follows{};
  /// Microseconds since 1970.
  Index written_at = 0;
  JAGREC_FIELDS(format_version, number, id, follows, written_at)
};

[[gnu::cold]] inline VersionStamp read_stamp(const Dict<std::string>& metadata) {
  if (!metadata.contains(VersionStamp::entry) || !metadata.contains(checksums_entry)) {
    fail("metadata", "expected a base or a delta that a DeltaWriter wrote, got another safetensors file");
  }
  const Attribute fields = parse_json(metadata[VersionStamp::entry]);
  if (fields["format_version"].integer() != VersionStamp::current_format) {
    fail("metadata", "expected delta format ", VersionStamp::current_format, ", got ", fields["format_version"],
         "; a newer jagrec may read it");
  }
  auto stamp = from_attribute<VersionStamp>(fields);
  if (!is_row(stamp.number, VersionStamp::most) || !is_row(stamp.written_at, VersionStamp::most)) {
    fail("metadata", "expected a version's number and time, got ", stamp.number, " and ", stamp.written_at);
  }
  return stamp;
}

/// The versions that a folder had when it was listed. Files with other names are ignored.
class VersionFolder {
 public:
  static constexpr Index none = -1;

  [[gnu::cold]] explicit VersionFolder(std::filesystem::path folder) : folder_(std::move(folder)) {
    std::error_code error;
    for (std::filesystem::directory_iterator entry(folder_, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename().string();
      Index number = none;
      std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), number);
      if (!is_row(number, VersionStamp::most)) continue;
      if (name == file_name("base", number)) bases_.insert(number);
      if (name == file_name("delta", number)) deltas_.insert(number);
    }
    if (error) fail(ErrorKind::bad_file, "cannot list it", error.message());
  }

  std::filesystem::path base(Index number) const { return folder_ / file_name("base", number); }
  std::filesystem::path delta(Index number) const { return folder_ / file_name("delta", number); }

  Index newest_base() const { return bases_.empty() ? none : *bases_.rbegin(); }
  Index newest() const { return std::max(newest_base(), deltas_.empty() ? none : *deltas_.rbegin()); }
  const std::set<Index>& bases() const { return bases_; }
  bool has_delta(Index number) const { return deltas_.contains(number); }

  /// Whether it has a base, and every delta from there to the newest.
  bool has_no_gap() const {
    return !bases_.empty() &&
           std::distance(deltas_.upper_bound(newest_base()), deltas_.end()) == newest() - newest_base();
  }

  /// Empty if it has no file of that version whose header can be read.
  [[gnu::cold]] std::string id_of(Index number) const try {
    const VersionStamp stamp = read_stamp(SafetensorsFile(has_delta(number) ? delta(number) : base(number)).metadata());
    return stamp.number == number ? stamp.id : "";
  } catch (const Error&) {
    return "";
  }

  /// Throws unless it has that delta, which a later one needs.
  void expect_delta(Index number) const {
    if (has_delta(number)) return;
    fail(ErrorKind::bad_file, file_name("delta", number), "expected this file before ", file_name("delta", newest()),
         ", but it is missing");
  }

  /// Removes the files that the base with this number makes needless, from the oldest on.
  void remove_before(Index base_number) const {
    std::error_code ignored;
    for (const Index number : bases_) {
      if (number < base_number) std::filesystem::remove(base(number), ignored);
    }
    for (const Index number : deltas_) {
      if (number <= base_number) std::filesystem::remove(delta(number), ignored);
    }
  }

 private:
  static std::string file_name(std::string_view kind, Index number) {
    const std::string digits = std::to_string(number);
    return text(kind, '-', std::string(std::max<Index>(6 - std::ssize(digits), 0), '0'), digits, ".safetensors");
  }

  std::filesystem::path folder_;
  std::set<Index> bases_;
  std::set<Index> deltas_;
};

/// `action()`, with the file's name before any error.
template <class Action>
auto in_file(const std::filesystem::path& path, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    fail(kind_in_file(error), path.filename().string(), error.what());
  }
}

}  // namespace jagrec::detail
