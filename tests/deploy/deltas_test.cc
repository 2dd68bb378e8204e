#include <csignal>
#include <jagrec/jagrec.hpp>

#include "tests/support/versions.hpp"

using namespace jagrec;
using namespace test;
namespace fs = std::filesystem;

namespace {

std::vector<RawResult> served_by(const LiveModel<>& live) { return answers_of(*live.current().program); }

/// Writes a delta again, with right checksums, and with `tensor` under `name`. An absent one is left out.
void forge(const fs::path& path, const std::string& name, const AnyTensor<Cpu>& tensor) {
  const detail::SafetensorsFile file(path);
  Strings names;
  std::vector<AnyTensor<Cpu>> tensors;
  for (const detail::StoredTensor& stored : file.tensors()) {
    if (stored.name == name || stored.name.starts_with(detail::padding_prefix)) continue;
    names.push_back(stored.name);
    tensors.push_back(file.copy(stored, true, Cpu{}));
  }
  if (tensor.type().present()) {
    names.push_back(name);
    tensors.push_back(tensor);
  }
  detail::write_safetensors(Dict<AnyTensor<Cpu>>(names, tensors),
                            detail::with_stamp({}, detail::read_stamp(file.metadata())),
                            detail::Contents::aligned_and_checked, path);
}

}  // namespace

TEST_CASE("a base and its deltas give exactly the scores of a full save, in every table format") {
  for (const std::optional<DataType> format :
       {std::optional<DataType>(), {DataType::fp16}, {DataType::int8}, {DataType::int4}}) {
    Trainer trainer;
    const fs::path folder = fresh_folder();
    const fs::path of_quantized = fresh_folder();
    std::optional<DeltaWriter> writer(std::in_place, folder, DeltaOptions{format});
    CHECK(writer->write(trainer.traced) == 0);
    LiveModel<> live(folder);
    for (int version = 1; version <= 6; ++version) {
      const auto before = served_by(live);
      trainer.step();
      if (version == 3) writer.emplace(folder, DeltaOptions{format});
      CHECK(writer->write(trainer.traced) == version);
      CHECK(live.update());
      CHECK(live.current().version.number == version);
      CHECK(served_by(live) == trainer.answers(format));
      CHECK(served_by(live) != before);
      if (format) DeltaWriter(of_quantized).write(quantize(trainer.traced, *format));
    }
    CHECK_FALSE(live.update());
    CHECK(answers_in(folder) == trainer.answers(format));
    if (format) CHECK(answers_in(of_quantized) == trainer.answers(format));
  }
}

TEST_CASE("a delta has only what has changed, even from a new writer that quantizes") {
  Trainer trainer;
  trainer.model.map.assign("user", Ints{70, 80, 90});
  trainer.writer.reset();
  DeltaWriter(trainer.folder, {DataType::int8}).write(trainer.traced);
  trainer.model.map.assign("user", Ints{70, 90});
  trainer.model.bags.weight("item").as<float>().mutable_data()[7 * 16] = 3;
  trainer.model.map(raw_batch(0));  // Counts are not weights.
  DeltaWriter writer(trainer.folder, {DataType::int8});
  writer.write(trainer.traced);

  const auto delta = read_state_dict(delta_in(trainer.folder, 1));
  const auto numbers = [&](const char* name) { return delta[name].as<Index>().to_vector(); };
  CHECK(delta.size() == 5);
  CHECK(numbers("rows/bags.embedding_bags.item.weight") == Ints{7});
  CHECK(delta["values/bags.embedding_bags.item.weight"].type() == TensorType{DType::uint8, {1, 20}});
  CHECK(numbers("removed_ids/map.user.id_table") == Ints{80, 90});
  CHECK(numbers("added_ids/map.user.id_table") == Ints{90});
  CHECK(numbers("added_rows/map.user.id_table") == Ints{1});

  writer.write(trainer.traced);
  CHECK(read_state_dict(delta_in(trainer.folder, 2)).size() == 0);
  CHECK(answers_in(trainer.folder) == trainer.answers(DataType::int8));
}

TEST_CASE("a bad delta is refused by name, the old version goes on serving, and the good one is then taken") {
  Trainer trainer;
  Trainer twin;
  trainer.publish(2);
  twin.publish(3);
  LiveModel<> live(trainer.folder);
  const auto old_answers = trainer.answers();
  trainer.publish(2);
  const fs::path next = delta_in(trainer.folder, 2);
  const std::string good = read_file(next);

  const auto check_refused = [&](const std::string& words) {
    CAPTURE(words);
    CHECK_ERROR("delta-000002.safetensors: ", live.update());
    CHECK_ERROR(words.c_str(), live.update());
    CHECK_ERROR(words.c_str(), load(trainer.folder));
    CHECK_ERROR(words.c_str(), compact(trainer.folder));
    CHECK(served_by(live) == old_answers);
    CHECK(LiveModel<>(trainer.folder).current().version.number == 1);
    write_file(next, good);
  };
  const auto check_bytes_refused = [&](const std::string& bytes, const std::string& words) {
    write_file(next, bytes);
    check_refused(words);
  };
  fs::remove(next);
  check_refused("missing");
  check_bytes_refused(read_file(delta_in(trainer.folder, 1)), "repeated");
  check_bytes_refused(read_file(delta_in(trainer.folder, 3)), "out of order");
  check_bytes_refused(read_file(delta_in(twin.folder, 2)), "foreign");
  check_bytes_refused(read_file(trainer.folder / "base-000000.safetensors"), "got a base");
  check_bytes_refused(good.substr(0, good.size() - 70), "cut short");
  check_bytes_refused("", "an empty file");
  save(trainer.traced, next);
  check_refused("another safetensors file");

  const auto check_forgery_refused = [&](const std::string& name, const AnyTensor<Cpu>& tensor, const char* words) {
    forge(next, name, tensor);
    check_refused(words);
  };
  check_forgery_refused("rows/bags.embedding_bags.plain.weight", Tensor<Index>{5}, "rising rows");
  check_forgery_refused("rows/bags.embedding_bags.plain.weight", Tensor<Index>{1, 1}, "rising rows");
  check_forgery_refused("values/bags.embedding_bags.plain.weight", {}, "a delta without it");
  check_forgery_refused("whole/head.bias", Tensor<float>{1, 2}, "expected float32[1]");
  check_forgery_refused("whole/tail.bias", Tensor<float>{1}, "no use for");
  check_forgery_refused("removed_ids/map.items.id_table", Tensor<Index>{12345}, "got 12345");

  for (std::size_t byte = 0; byte < good.size(); byte += 7) {
    std::string damaged = good;
    damaged[byte] ^= 4;
    write_file(next, damaged);
    REQUIRE(error_of([&] { live.update(); }) == doctest::Contains("delta-000002.safetensors: "));
  }
  write_file(next, good);
  CHECK_ERROR("one is missing", live.apply(delta_in(trainer.folder, 3)));
  live.apply(next);
  CHECK_ERROR("repeated", live.apply(next));
  CHECK(live.update());
  CHECK(served_by(live) == trainer.answers());
}

TEST_CASE("compaction leaves one base, which the writer and servers go on from") {
  Trainer trainer;
  trainer.publish(2);
  LiveModel<> behind(trainer.folder);
  trainer.publish(3);
  LiveModel<> level(trainer.folder);
  CHECK(compact(trainer.folder) == 4);
  CHECK(compact(trainer.folder) == 4);
  CHECK(count_files(trainer.folder) == 1);
  CHECK(answers_in(trainer.folder / "base-000004.safetensors") == trainer.answers());
  CHECK_FALSE(level.update());

  trainer.publish(1);
  CHECK(fs::exists(delta_in(trainer.folder, 5)));
  for (LiveModel<>* const live : {&behind, &level}) {
    CHECK(live->update());
    CHECK(served_by(*live) == trainer.answers());
  }
  fs::remove_all(trainer.folder);
  CHECK_ERROR("cannot list it", level.update());
  fs::create_directory(trainer.folder);
  CHECK_ERROR("expected a base", level.update());
  CHECK_ERROR("expected a base", LiveModel<>(trainer.folder));
}

TEST_CASE("a writer starts a new base for another graph, or after a damaged delta") {
  Trainer trainer;
  trainer.publish(2);
  LiveModel<> live(trainer.folder);
  CHECK(trainer.writer->write(quantize(trainer.traced, DataType::int8)) == 2);
  CHECK(fs::exists(trainer.folder / "base-000002.safetensors"));
  live.update();
  CHECK(served_by(live) == trainer.answers(DataType::int8));

  trainer.publish(2);
  write_file(delta_in(trainer.folder, 4), "damaged");
  CHECK_ERROR("delta-000004", live.update());
  CHECK(live.current().version.number == 3);
  CHECK_ERROR("another DeltaWriter", DeltaWriter(trainer.folder));
  CHECK(trainer.writer.emplace(trainer.folder).write(trainer.traced) == 5);
  live.update();
  CHECK(served_by(live) == trainer.answers());

  trainer.writer->write(trace(trainer.model.head, random_tensor({2, 23}, 0)));
  CHECK_ERROR("base-000006.safetensors: publish", live.update());
  CHECK(served_by(live) == trainer.answers());
}

TEST_CASE("a server follows a folder that is rolled back or replaced, once that has another version") {
  Trainer trainer;
  trainer.publish(4);
  LiveModel<> level(trainer.folder);
  LiveModel<> slow(trainer.folder);
  fs::remove(delta_in(trainer.folder, 3));
  trainer.publish(1);
  CHECK(level.update());
  CHECK(served_by(level) == trainer.answers());
  trainer.publish(1);
  CHECK(slow.update());
  CHECK(served_by(slow) == trainer.answers());

  level.update();
  LiveModel<> started_late(trainer.folder);
  fs::remove(delta_in(trainer.folder, 4));
  CHECK_FALSE(level.update());
  CHECK_FALSE(started_late.update());
  for (const fs::path& file : fs::directory_iterator(trainer.folder)) fs::remove(file);
  trainer.publish(2);
  CHECK(level.update());
  CHECK(level.current().version.number == 1);
  CHECK(served_by(level) == trainer.answers());
}

TEST_CASE("a lost delta makes a running writer start a base, and a half-copied base does not stop a new server") {
  Trainer trainer;
  trainer.publish(3);
  fs::remove(delta_in(trainer.folder, 1));
  trainer.publish(1);
  CHECK(answers_in(trainer.folder) == trainer.answers());
  fs::resize_file(trainer.folder / "base-000003.safetensors", 100);
  LiveModel<> live(trainer.folder);
  CHECK(live.current().version.number == 0);
  CHECK_ERROR("base-000003.safetensors", live.update());
}

TEST_CASE("a new writer removes the partial files of dead writers, and not one that is being written") {
  const fs::path folder = fresh_folder();
  write_file(folder / ".jagrec-1-0.partial", "left behind");
  detail::AtomicFile compacting(folder / "base");
  const DeltaWriter writer(folder);
  compacting.commit();
  CHECK(count_files(folder) == 1);
}

TEST_CASE("a tall matrix that is indexed without a lookup travels by rows") {
  const Tensor<float> table = random_tensor({5000, 4}, 0);
  GraphBuilder<> builder(builtin_ops());
  const auto weight = builder.parameters("table", table);
  const Exported<> model = builder.finish(jagrec::index_select(weight, 0, builder.input("", Tensor<Index>{0})));
  const fs::path folder = fresh_folder();
  DeltaWriter writer(folder);
  writer.write(model);
  LiveModel<> live(folder);
  table.mutable_data()[4 * 77] = 5;
  writer.write(model);
  CHECK(read_state_dict(delta_in(folder, 1))["rows/table"].as<Index>().to_vector() == Ints{77});
  live.update();
  CHECK(live.program().run<Tensor<float>>(Tensor<Index>{77}) == table.rows(77, 1));
}

TEST_CASE("a write that fails loses nothing") {
  Trainer trainer;
  trainer.publish(2);
  trainer.step();
  {
    const FullDisk full(500);
    CHECK_ERROR("cannot write it", trainer.writer->write(trainer.traced));
  }
  CHECK(count_files(trainer.folder) == 2);
  trainer.publish(1);
  CHECK(answers_in(trainer.folder) == trainer.answers());
}

TEST_CASE("a writer that is killed at any point loses no version that it had finished") {
  const fs::path folder = fresh_folder();
  const EmbeddingBagCollection<> bags{{"t", 2000, 16}};
  const Exported<> traced = trace(bags, random_batch({"t"}, {}));
  const auto write_version = [&](DeltaWriter& writer, Index number) {
    std::fill_n(bags.weight("t").as<float>().mutable_data(), 2000 * 16, static_cast<float>(number));
    return writer.write(traced);
  };
  for (int delay = 0; delay < 12; ++delay) {
    std::array<int, 2> pipe{};
    REQUIRE(::pipe(pipe.data()) == 0);
    const pid_t child = fork();
    if (child == 0) {
      DeltaWriter writer(folder);
      for (Index number = detail::VersionFolder(folder).newest() + 1; write_version(writer, number) == number;
           ++number) {
        if (::write(pipe[1], &number, sizeof number) < 0) break;
      }
      std::_Exit(1);
    }
    close(pipe[1]);
    Index finished = -1;
    REQUIRE(::read(pipe[0], &finished, sizeof finished) > 0);
    CHECK_ERROR("in use", DeltaWriter(folder));
    usleep(400 * delay);
    kill(child, SIGKILL);
    waitpid(child, nullptr, 0);
    while (::read(pipe[0], &finished, sizeof finished) > 0) continue;
    close(pipe[0]);

    const Floats weights = load(folder).parameters().values()[0].as<float>().to_vector();
    CHECK(weights == Floats(weights.size(), static_cast<float>(detail::VersionFolder(folder).newest())));
    CHECK(weights[0] >= finished);
  }
  const DeltaWriter last(folder);
  CHECK(count_files(folder) == detail::VersionFolder(folder).newest() + 1);
}
