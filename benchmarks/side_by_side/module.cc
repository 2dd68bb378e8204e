// The Python module `native`: the workloads' data, and the contenders that are written in C++.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory_resource>
#include <new>
#include <string>
#include <tuple>

#include "benchmarks/raw_ids.hpp"
#include "benchmarks/side_by_side/contenders.hpp"

namespace benchmarks {
namespace {

namespace py = pybind11;

/// Memory that gets no huge pages, whatever the system's setting.
class OrdinaryPages : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* const memory = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    ::madvise(memory, bytes, MADV_NOHUGEPAGE);
    return memory;
  }
  void do_deallocate(void* memory, std::size_t bytes, std::size_t /*alignment*/) override { ::munmap(memory, bytes); }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

Tables on_ordinary_pages(const Tables& tables) {
  static OrdinaryPages pages;
  return jagrec::clone(to(tables, Cpu({.memory = &pages})));
}

Tables make_named_tables(const std::string& workload, const std::string& format, const Cpu& cpu) {
  const auto formats = enum_names(jagrec::DataType());
  const auto type = static_cast<jagrec::DataType>(std::ranges::find(formats, format) - formats.begin());
  return to(Tables(table_configs(workload_named(workload), type), {}, cpu), Cpu());
}

Batches make_batches(const std::string& name, const std::string& ids, Index batch_size, Index least_ids) {
  Workload workload = workload_named(name);
  workload.batch_size = batch_size;
  return draw_batches(workload, ids == "zipf", least_ids);
}

py::array as_array(const jagrec::AnyTensor<>& tensor) {
  const std::array dtypes{"", "float32", "float64", "float16", "", "int32", "int64", "uint8"};
  std::vector<Index> shape(tensor.rank());
  for (int axis = 0; axis < tensor.rank(); ++axis) shape[axis] = tensor.shape()[axis];
  const py::capsule owner(new jagrec::AnyTensor<>(tensor),
                          [](void* kept) { delete static_cast<jagrec::AnyTensor<>*>(kept); });
  return {py::dtype(dtypes.at(static_cast<std::size_t>(tensor.dtype()))), shape, bytes_of(tensor).data(), owner};
}

std::map<std::string, py::array> as_arrays(const jagrec::Dict<jagrec::AnyTensor<>>& tensors) {
  std::map<std::string, py::array> arrays;
  for (const auto& [name, tensor] : tensors) arrays[name] = as_array(tensor);
  return arrays;
}

py::list results(const Contender& contender) {
  py::list arrays;
  for (const jagrec::AnyTensor<>& tensor : contender.written()) arrays.append(as_array(tensor));
  for (const jagrec::AnyTensor<>& tensor : contender.unread()) arrays.append(as_array(tensor));
  return arrays;
}

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <class T>
jagrec::Tensor<T> copy_of(const Array<T>& array) {
  const auto flat = jagrec::Tensor<T>::borrow({array.data(), static_cast<std::size_t>(array.size())}).clone();
  return array.ndim() == 2 ? flat.reshape({array.shape(0), array.shape(1)}) : flat;
}

void bind_data(py::module_& native) {
  const auto make_cpu = [](int threads, bool bf16) {
    return Cpu({.threads = threads, .allow_bfloat16_products = bf16});
  };
  py::class_<Cpu>(native, "Cpu").def(py::init(make_cpu), py::arg("threads"), py::arg("bf16") = false);
  py::class_<jagrec::Tensor<float>>(native, "Floats").def(py::init(&copy_of<float>));
  py::class_<VariableBatch>(native, "VariableBatch")
      .def(py::init([](const Array<Index>& values, const Array<std::int32_t>& lengths, const Array<Index>& bags,
                       const Array<Index>& inverse) {
        return VariableBatch{copy_of(values), copy_of(lengths), copy_of(bags), copy_of(inverse)};
      }));
  py::class_<Dense>(native, "Dense")
      .def(py::init<std::vector<Index>, std::vector<Index>, jagrec::Tensor<float>, jagrec::Tensor<float>>());
  py::class_<jagrec::KeyGroup>(native, "Group").def(py::init<std::string, std::vector<std::string>>());
  py::class_<Ids>(native, "Ids")
      .def("values", [](const Ids& ids) { return as_array(ids.values()); })
      .def("lengths", [](const Ids& ids) { return as_array(ids.lengths()); });
  py::class_<Tables>(native, "Tables")
      .def(py::init(&make_named_tables))
      .def("on_ordinary_pages", on_ordinary_pages)
      .def("weight", [](const Tables& tables, const std::string& name) { return as_array(tables.weight(name)); })
      .def("shapes", [](const Tables& tables) {
        std::vector<std::tuple<std::string, Index, Index>> shapes;
        for (const auto& table : tables.embedding_bag_configs())
          shapes.emplace_back(table.name, table.num_embeddings, table.embedding_dim);
        return shapes;
      });
  native.def("batch_size", [](const std::string& workload) { return workload_named(workload).batch_size; });
  native.def("batches", make_batches).def("arriving_ids", arriving_ids);
  native.def("known_ids", [](const std::string& workload) {
    std::vector<py::array> arrays;
    for (const Feature& feature : workload_named(workload).features)
      arrays.push_back(as_array(jagrec::Tensor<std::int64_t>(known_ids(std::ssize(arrays), feature.rows))));
    return arrays;
  });
  native.def("dlrm_weights",
             [](const Tables& tables, const Dense& dense) { return as_arrays(dlrm_weights(tables, dense)); });
  using Integers = std::vector<Index>;
  native.def("rank_weights", [](const Tables& tables, const Integers& hidden) {
    std::vector<std::pair<std::string, py::array>> in_order;
    for (const auto& [name, tensor] : rank_weights(tables, hidden)) in_order.emplace_back(name, as_array(tensor));
    return in_order;
  });
  py::class_<SequenceWorkload>(native, "SequenceWorkload")
      .def(py::init<std::string, Index, Index, float, Integers, Integers, Integers>());
  native.def("sequence_weights",
             [](const SequenceWorkload& workload) { return as_arrays(sequence_weights(workload)); });
  native.def("encoder_weights", [](Index width) { return as_arrays(encoder_weights(width)); });
}

void bind_contenders(py::module_& native) {
  py::class_<Contender>(native, "Contender").def("time", &Contender::time).def("results", results);
  native.def("lookup", lookup).def("build_look_up_regroup", build_look_up_regroup);
  native.def("fbgemm", fbgemm).def("touch_rows", touch_rows).def("flat_copy", flat_copy);
  native.def("regroup", regroup).def("batch_operation", batch_operation).def("dense_operation", dense_operation);
  native.def("update", update).def("dlrm_train", dlrm_train).def("dlrm_serve", dlrm_serve);
  native.def("look_up_and_interact", look_up_and_interact).def("fbgemm_and_interact", fbgemm_and_interact);
  native.def("rank_train", rank_train);
  native.def("map_serve", map_serve).def("map_train", map_train);
  native.def("sequence_serve", sequence_serve).def("sequence_train", sequence_train);
  native.def("seconds_to_read", [](const std::vector<std::pair<std::uintptr_t, Index>>& outputs) {
    const Cpu cpu;
    return seconds([&] {
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      for (const auto& [address, bytes] : outputs) read(reinterpret_cast<const void*>(address), bytes, cpu);
    });
  });
}

}  // namespace
}  // namespace benchmarks

PYBIND11_MODULE(native, native) {
  benchmarks::bind_data(native);
  benchmarks::bind_contenders(native);
}
