#pragma once

// The ONNX node that stands for a leaf module: what the exporter and the custom-op library agree on. Its inputs are the
// tensors of the module's arguments, without the empty slots, and then its weights.
namespace examples::leaf_node {

inline constexpr const char* domain = "jagrec";
inline constexpr int domain_version = 1;
inline constexpr const char* op_type = "Leaf";

/// Its attributes, which are strings: where the module sits in the model, and `serialize` of the leaf and of its spec.
inline constexpr const char* path = "path";
inline constexpr const char* metadata = "metadata";
inline constexpr const char* input_spec = "input_spec";

}  // namespace examples::leaf_node
