// The CPU's passes as a Python module. It is built once for each width of vector, under the name
// UFFC_MODULE. Every count of channels is a multiple of 16.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>

#include "batchnorm.h"
#include "correlate.h"
#include "direct.h"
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

// A class that Python only constructs, from arguments of the types `Members`.
template <class Class, class... Members>
void define(py::module_& module, const std::string& name) {
  py::class_<Class>(module, name.c_str(), py::module_local()).def(py::init<Members...>());
}

template <int Side>
void define_tiles(py::module_& module) {
  using Covered = decltype(Run<Side>::rows);
  using Matrix = decltype(Transform<Side>::matrix);
  const std::string side = std::to_string(Side);
  define<Run<Side>, int64_t, int, int, int, Covered, Covered, Matrix>(module, "Run" + side);
  define<TiledOutput<Side>, Run<Side>, Image, Destination>(module, "TiledOutput" + side);
  if constexpr (Side > 3) {
    define<TiledImage<Side>, Run<Side>, Image>(module, "TiledImage" + side);
    module.def("to_points", to_points<Side>, WithoutTheGil());
  }
  using Second = std::conditional_t<Side == 3, TiledImage<6>, Filters>;
  module.def("multiply_into", multiply_into<Second, TiledOutput<Side>>, WithoutTheGil());
}

}  // namespace
}  // namespace uffc

PYBIND11_MODULE(UFFC_MODULE, module) {
  using namespace uffc;
  using Numbers = std::vector<int>;
  using Size = std::array<int, 2>;
  define<Image, uintptr_t, bool, int64_t>(module, "Image");
  define<Destination, Image, Image, Image, bool, Image, Image, uintptr_t, uintptr_t>(module,
                                                                                     "Destination");
  module.def("finish", finish, WithoutTheGil());

  define<Planes, int, int, int, int, float, float>(module, "Planes");
  module.def("to_spectrum", to_spectrum, WithoutTheGil());
  module.def("from_spectrum", from_spectrum, WithoutTheGil());

  define<Norm, Image, Image, Image, Image, float, float>(module, "Norm");
  module.def("moments", moments, WithoutTheGil());
  module.def("norm_relu", norm_relu, WithoutTheGil());
  module.def("norm_relu_backward", norm_relu_backward, WithoutTheGil());

  define<Weights, Image, int, bool>(module, "Weights");
  define<Band, Numbers, Numbers, Numbers>(module, "Band");
  define<Crossing, Band, Band, int, Size, Size>(module, "Crossing");
  module.def("convolve", convolve, WithoutTheGil());
  module.def("correlate", correlate, WithoutTheGil());

  define<Points, uintptr_t, int, int, int64_t, int64_t, int64_t>(module, "Points");
  define<Filters, Weights, decltype(Transform<3>::matrix)>(module, "Filters");
  define_tiles<3>(module);
  define_tiles<4>(module);
  define_tiles<6>(module);
}
