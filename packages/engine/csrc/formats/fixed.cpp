// The formats whose activations are int16.
#include "formats/fixed.h"

#include "formats/codes.h"

namespace {

const FormatName<Fixed<Codes12>> int12_format("int12");

// Without an instruction that adds four products of bytes, int8 activations would be no faster.
const bool has_wide_int8 =
    !kHasVnni && !kHasSdot && (FormatName<Fixed<Codes8>>("int8 by int16"), true);

}  // namespace
