#include "tests/cuda/imported_files.hpp"

#include <jagrec/jagrec.hpp>
#include <jagrec/pt2.hpp>

#include "tests/support/files.hpp"

std::filesystem::path test::import_archive(const std::string& name) {
  std::filesystem::path path = fresh_folder() / "imported.safetensors";
  jagrec::save(jagrec::load_pt2("tests/torchrec/archives/" + name + ".pt2"), path);
  return path;
}
