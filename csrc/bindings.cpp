// The Python module. It takes addresses and a stream, so it survives an upgrade of PyTorch.
#include <pybind11/pybind11.h>

#include <map>
#include <stdexcept>
#include <string>

#ifdef UFFC_HOST
#include "host/emulation.h"
#else
#include <cuda_runtime_api.h>
#endif
#include "problem.h"

namespace uffc {

void check(int status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it
  throw std::runtime_error(cudaGetErrorString(static_cast<cudaError_t>(status)));
}

namespace {

class OnDevice {
 public:
  explicit OnDevice(int device) {
    check(cudaGetDevice(&previous_));
    check(cudaSetDevice(device));
  }
  ~OnDevice() { cudaSetDevice(previous_); }

 private:
  int previous_ = 0;
};

template <void (*Product)(const Problem&, Type, void*)>
void run(const Problem& problem, const std::string& type, int device, uintptr_t stream) {
  static const std::map<std::string, Type> types = {{"bfloat16", Type::bfloat16},
                                                    {"float16", Type::float16},
                                                    {"tf32", Type::tf32},
                                                    {"float32", Type::float32}};
  const OnDevice guard(device);
  Product(problem, types.at(type), reinterpret_cast<void*>(stream));
  check(cudaGetLastError());
}

int architecture_on(int device) {
  const OnDevice guard(device);
  return architecture();
}

std::string why_unavailable(int device) {
  try {
    architecture_on(device);
    return "";
  } catch (const std::runtime_error& error) {
    return std::string("this build does not suit the card or its driver (") + error.what() + ")";
  }
}

}  // namespace
}  // namespace uffc

PYBIND11_MODULE(_cuda, module) {
  using uffc::Problem;
#define FIELD(name) def_readwrite(#name, &Problem::name)
  pybind11::class_<Problem>(module, "Problem", pybind11::module_local())
      .def(pybind11::init<>())
      .FIELD(x).FIELD(other).FIELD(out).FIELD(position).FIELD(weight)
      .FIELD(bias).FIELD(addend).FIELD(residual).FIELD(gate).FIELD(gate_bits).FIELD(signs)
      .FIELD(addend_pitch).FIELD(wide_bias).FIELD(zero_padded)
      .FIELD(batch).FIELD(height).FIELD(width).FIELD(roll).FIELD(pad)
      .FIELD(n).FIELD(k).FIELD(true_k).FIELD(grad_pitch).FIELD(splits)
      .FIELD(relu).FIELD(adjoint).FIELD(large_tiles);
  module.def("gather_product", uffc::run<uffc::gather_product>);
  module.def("weight_product", uffc::run<uffc::weight_product>);
  module.def("architecture", uffc::architecture_on);
  module.def("why_unavailable", uffc::why_unavailable);
#ifdef UFFC_HOST
  module.attr("device_type") = "cpu";
#else
  module.attr("device_type") = "cuda";
#endif
}
