// The CPU's passes as a Python module. It is built once for each width of vector, under the name
// UFFC_MODULE. Every count of channels is a multiple of 16.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <string>

#include "batchnorm.h"
#include "fourier.h"
#include "winograd.h"

namespace py = pybind11;

namespace uffc {
namespace {

using WithoutTheGil = py::call_guard<py::gil_scoped_release>;

void finish(Image x, int64_t pixels, int channels, Destination to, int threads) {
  each_vector(pixels, channels, threads,
              [=](int64_t pixel, int c) { to.store(pixel, c, x.load(pixel, c)); });
}

// work(i) for every i below `count`. Each call has one thread, and the calls share them all.
py::list side_by_side(const py::function& work, int count, int threads) {
  py::list results(count);
  std::exception_ptr failure;  // only touched with the GIL held
  {
    const py::gil_scoped_release released;
#pragma omp parallel num_threads(threads)
    {
      const py::gil_scoped_acquire held;  // PyTorch lets go of it while it computes
#pragma omp for nowait schedule(dynamic)
      for (int i = 0; i < count; ++i) {
        omp_set_num_threads(1);  // until this region ends
        try {
          results[i] = work(i);
        } catch (...) {
          failure = std::current_exception();
        }
      }
    }
  }
  if (failure) std::rethrow_exception(failure);
  return results;
}

template <int Side>
void define_transforms(py::module_& module) {
  using Covered = decltype(Run<Side>::rows);
  py::class_<Run<Side>>(module, ("Run" + std::to_string(Side)).c_str(), py::module_local())
      .def(py::init<int64_t, int64_t, int, int, int, Covered, Covered>());
  module.def("to_points", to_points<Side>, WithoutTheGil());
  if constexpr (Side < 6) module.def("from_points", from_points<Side>, WithoutTheGil());
}

}  // namespace
}  // namespace uffc

PYBIND11_MODULE(UFFC_MODULE, module) {
  using namespace uffc;
  py::class_<Image>(module, "Image", py::module_local()).def(py::init<uintptr_t, bool, int64_t>());
  py::class_<Destination>(module, "Destination", py::module_local())
      .def(py::init<Image, Image, Image, bool, Image, Image, uintptr_t, uintptr_t>());
  py::class_<Planes>(module, "Planes", py::module_local())
      .def(py::init<int, int, int, int, float, float, uintptr_t>());
  module.def("to_spectrum", to_spectrum, WithoutTheGil());
  module.def("from_spectrum", from_spectrum, WithoutTheGil());
  py::class_<Norm>(module, "Norm", py::module_local()).def(py::init<Image, Image, Image, float>());
  py::class_<Reduction>(module, "Reduction", py::module_local())
      .def(py::init<int64_t, int, int, Image>());
  module.def("partial_moments", partial_moments, WithoutTheGil());
  module.def("partial_sums", partial_sums, WithoutTheGil());
  module.def("norm_relu", norm_relu, WithoutTheGil());
  module.def("norm_relu_backward", norm_relu_backward, WithoutTheGil());
  define_transforms<3>(module);
  define_transforms<4>(module);
  define_transforms<6>(module);
  module.def("add_from_points", add_from_points, WithoutTheGil());
  module.def("side_by_side", side_by_side);
  module.def("finish", finish, WithoutTheGil());
}
