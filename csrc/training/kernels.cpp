// Compiled once per instruction set, with GCDM_TRAINING naming the result.
#include "training/activation.h"
#include "training/convolution.h"
#include "training/packing.h"
#include "training/weight_gradient.h"

namespace gcdm::training {

const Kernels GCDM_TRAINING{
    .lanes = kWidth,
    .depth = kDepth,
    .tile_outputs = kTileOutputs,
    .tile_inputs = kTileInputs,
    .tile_size = kTileSize,
    .pack = pack,
    .convolve = convolve,
    .add_weight_gradient = add_weight_gradient,
    .add_moments = add_moments,
    .add_gradient_moments = add_gradient_moments,
    .activate = activate,
    .activate_backward = activate_backward,
};

}  // namespace gcdm::training
