#include <memory>
#include <utility>
#include <vector>

#include "tests/emulator/src/streams.hpp"

using namespace emulator::detail;

struct CUgraph_st {
  std::shared_ptr<const std::vector<Work>> work;
};

struct CUgraphExec_st {
  std::shared_ptr<const std::vector<Work>> work;
};

namespace {

/// Takes every stream out of `capture`, and says whether its origin had waited for all their work.
bool disband(const Capture& capture) {
  CapturedProgress awaited = capture.origin->captured;
  bool joined = true;
  for (const auto& stream : all_streams()) {
    if (stream->capture.get() != &capture) continue;
    joined = joined && awaited[stream.get()] == stream->captured[stream.get()];
    stream->capture.reset();
    stream->captured.clear();
  }
  return joined;
}

}  // namespace

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  const ApiLock lock;
  if (stream == nullptr || stream == cudaStreamLegacy) return failed(cudaErrorStreamCaptureUnsupported);
  if (find_stream(stream) == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (stream->capture) return failed(cudaErrorIllegalState);
  stream->capture = std::make_shared<Capture>(Capture{.origin = stream, .mode = mode});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const ApiLock lock;
  *graph = nullptr;
  const Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  const std::shared_ptr<Capture> capture = found->capture;
  if (!capture) return failed(cudaErrorIllegalState);
  if (capture->origin != found) return capture->refuse(cudaErrorStreamCaptureUnmatched);
  if (capture->mode != cudaStreamCaptureModeRelaxed && capture->thread != std::this_thread::get_id()) {
    return capture->refuse(cudaErrorStreamCaptureWrongThread);
  }
  const bool joined = disband(*capture);
  if (capture->invalidated) return failed(cudaErrorStreamCaptureInvalidated);
  if (!joined) return failed(cudaErrorStreamCaptureUnjoined);
  *graph = new CUgraph_st{std::make_shared<std::vector<Work>>(std::move(capture->work))};
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const ApiLock lock;
  const Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (found->is_null_stream() && is_null_stream_out_of_use(found->device))
    return failed(cudaErrorStreamCaptureImplicit);
  if (!found->capture) {
    *status = cudaStreamCaptureStatusNone;
  } else {
    *status = found->capture->invalidated ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, void* nodes, size_t* count) {
  if (graph == nullptr || nodes != nullptr) return failed(cudaErrorInvalidValue);
  *count = graph->work->size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  if (graph == nullptr || flags != 0) return failed(cudaErrorInvalidValue);
  *executable = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const ApiLock lock;
  Stream* const found = find_stream(stream);
  if (found == nullptr) return failed(cudaErrorInvalidResourceHandle);
  if (executable == nullptr) return failed(cudaErrorInvalidValue);
  if (found->capture) return found->capture->refuse(cudaErrorStreamCaptureUnsupported);
  ++totals.graph_launches;
  return found->submit([work = executable->work] {
    for (const Work& piece : *work) piece();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (graph == nullptr) return failed(cudaErrorInvalidValue);
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (executable == nullptr) return failed(cudaErrorInvalidValue);
  delete executable;
  return cudaSuccess;
}
