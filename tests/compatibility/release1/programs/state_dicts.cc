// usage: state_dicts write|check FILE
// The first release wrote FILE with this program. Every release must load it, and get the same tables.

#include <cstdlib>
#include <jagrec/jagrec.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace {

/// Every format. At the widths of 8, 12 and 24, one of them has the size of TorchRec's rows, and a table of one row
/// gives the least evidence of its layout.
jagrec::EmbeddingBagCollection<> deferred_tables() {
  using enum jagrec::DataType;
  std::vector<jagrec::EmbeddingBagConfig> tables;
  for (const jagrec::DataType format : {fp32, fp16, bf16, int8, int8_fp32_scale, int4}) {
    for (const jagrec::Index width : {3, 8, 12, 24}) {
      for (const jagrec::Index rows : {1, 1, 1, 9}) {
        tables.push_back({"t" + std::to_string(tables.size()), rows, width, {}, jagrec::Pooling::sum, format});
      }
    }
  }
  return jagrec::EmbeddingBagCollection<>::deferred(tables);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return EXIT_FAILURE;
  const auto original = jagrec::materialize(deferred_tables());
  if (std::string_view(argv[1]) == "write") jagrec::write_state_dict(jagrec::state_dict(original), argv[2]);

  const auto tensors = jagrec::read_state_dict(argv[2]);
  auto loaded = deferred_tables();
  jagrec::load_state_dict(loaded, tensors);
  auto assigned = deferred_tables();
  for (const jagrec::EmbeddingBagConfig& table : original.embedding_bag_configs()) {
    assigned.set_weight(table.name, tensors["embedding_bags." + table.name + ".weight"]);
  }
  const bool are_equal = jagrec::allclose(loaded, original, {0, 0}) && jagrec::allclose(assigned, original, {0, 0});
  return are_equal ? EXIT_SUCCESS : EXIT_FAILURE;
}
