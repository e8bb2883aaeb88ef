// What both kernels of max pooling share. A thread takes COUNT neighbouring channels of one cell,
// which is a pixel of the pooled image, or the STRIDE pixels of the whole one.
//
// A winner's place is the number of its tap, with columns counted first. Places are dense bytes.

struct Arguments {
  View whole, pooled;
  char* places;
  Divisor vectors, columns, rows, depths;
  int cells;
};

constexpr int PLACE_WORDS = (COUNT + 3) / 4;

INLINE Place cell_at(int index, const Arguments& args) {
  Place cell;
  cell.channel = split_off(index, args.vectors) * COUNT;
  cell.column = split_off(index, args.columns);
  cell.row = split_off(index, args.rows);
  cell.depth = RANK > 2 ? split_off(index, args.depths) : 0;
  cell.image = index;
  return cell;
}

INLINE Place corner_of(const Place& cell) {
  return {cell.image, cell.channel, cell.depth * STRIDE[0], cell.row * STRIDE[1], cell.column * STRIDE[2]};
}

INLINE Place moved(const Place& at, int depths, int rows, int columns) {
  return {at.image, at.channel, at.depth + depths, at.row + rows, at.column + columns};
}

INLINE bool is_inside(const View& view, const Place& at) {
  return (RANK < 3 || within(at.depth, view.size.depth)) & within(at.row, view.size.row) & within(at.column, view.size.column);
}

// In bytes, and unsigned as in address_of().
INLINE char* places_at(const Arguments& args, const Place& at) {
  const Place& size = args.pooled.size;
  const unsigned pixel = ((unsigned(at.image) * size.depth + at.depth) * size.row + at.row) * size.column + at.column;
  return args.places + int(pixel * size.channel + at.channel);
}
