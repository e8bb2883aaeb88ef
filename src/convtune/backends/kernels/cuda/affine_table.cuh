// A prologue's scales and shifts, with an entry for each channel or for each channel of each sample.

struct AffineTable {
  const float *scale, *shift;
  int image_step;  // 0 if all samples share their entries. Otherwise a tile lies in one sample.
};
