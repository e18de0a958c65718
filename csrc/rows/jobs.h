// Every job that a backend must run.
#pragma once

#include <variant>

#include "rows/fusion.h"
#include "rows/loss.h"
#include "rows/loss_backward.h"
#include "rows/opinion.h"

namespace gcdm {

using AnyJob =
    std::variant<const Opinion*, const OpinionBackward*, const Fusion*, const FusionBackward*,
                 const Loss<kUsualRates>*, const Loss<kMaxRates>*, const LossTotal*,
                 const LossBackward<kUsualRates>*, const LossBackward<kMaxRates>*>;

}  // namespace gcdm
