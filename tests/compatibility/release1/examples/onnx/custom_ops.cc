// The library that teaches ONNX Runtime the leaf nodes that to_onnx writes. docs/onnx.md describes it.

#include <cstddef>
#include <mutex>

#include "examples/onnx/leaf_kernel.hpp"

namespace {

using examples::LeafKernel;
namespace leaf_node = examples::leaf_node;

/// One op serves every module: it takes and gives any number of tensors, of any types.
struct LeafSchema : Ort::CustomOpBase<LeafSchema, LeafKernel, /*WithStatus=*/true> {
  static const char* GetName() { return leaf_node::op_type; }

  static std::size_t GetInputTypeCount() { return 1; }
  static auto GetInputType(std::size_t /*index*/) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  static auto GetInputCharacteristic(std::size_t /*index*/) { return INPUT_OUTPUT_VARIADIC; }
  static bool GetVariadicInputHomogeneity() { return false; }

  static std::size_t GetOutputTypeCount() { return 1; }
  static auto GetOutputType(std::size_t /*index*/) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; }
  static auto GetOutputCharacteristic(std::size_t /*index*/) { return INPUT_OUTPUT_VARIADIC; }
  static bool GetVariadicOutputHomogeneity() { return false; }

  static OrtStatus* CreateKernelV2(const OrtApi& /*api*/, const OrtKernelInfo* node, void** kernel) {
    return examples::status_of([&] { *kernel = new LeafKernel(Ort::ConstKernelInfo(node)); });
  }
};

/// It must outlive the sessions that use it.
OrtCustomOpDomain* leaf_domain() {
  static const LeafSchema schema;
  static const Ort::CustomOpDomain domain = [] {
    Ort::CustomOpDomain made(leaf_node::domain);
    made.Add(&schema);
    return made;
  }();
  return domain;
}

}  // namespace

/// What ONNX Runtime calls when it is given this library.
extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* runtime) {
  const OrtApi* api = runtime->GetApi(ORT_API_VERSION);
  if (api == nullptr) {
    return runtime->GetApi(1)->CreateStatus(ORT_FAIL, "jagrec's custom ops were built for a newer ONNX Runtime");
  }
  static std::once_flag once;  // Another session's kernels may be reading what this sets.
  std::call_once(once, [api] { Ort::InitApi(api); });
  return examples::status_of([&] { Ort::ThrowOnError(api->AddCustomOpDomain(options, leaf_domain())); });
}
