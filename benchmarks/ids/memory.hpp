#pragma once

#include <cstdio>
#include <filesystem>
#include <jagrec/jagrec.hpp>
#include <stdexcept>

#include "benchmarks/raw_ids.hpp"
#include "benchmarks/resident_memory.hpp"

namespace benchmarks {

/// Prints what a server holds for each id, once it has loaded a model of one full map and answered a request.
inline void measure_map_memory(Index ids, const std::filesystem::path& folder) {
  const Workload workload{"", {{ids, 1, 1, 1}}, 2048};
  const Ids rows = draw_batches(workload, /*zipf=*/false, 1).front();
  const Ids request = with_raw_ids(rows);
  const std::filesystem::path file = folder / "map.safetensors";
  jagrec::save(jagrec::trace(full_map(workload), request), file);

  const double before = held_megabytes();
  reset_peak();
  const auto program = jagrec::compile(jagrec::load(file, {.copy_weights = true}), {.for_serving = true});
  if (program.run<Ids>(request).values() != rows.values()) throw std::runtime_error("the loaded map gives other rows");

  const double millions = static_cast<double>(ids) / 1e6;
  std::printf("bytes for each of %g million ids: %.1f resident, %.1f at the peak of loading, %.1f in the file\n",
              millions, (held_megabytes() - before) / millions, (peak_megabytes() - before) / millions,
              static_cast<double>(std::filesystem::file_size(file)) / 1e6 / millions);
}

}  // namespace benchmarks
