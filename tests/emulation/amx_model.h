// A scalar model of AMX's tiles, for x86_model.h. Where the chip would fault, it aborts.
#pragma once

// For test_x86.py to read and to set.
#pragma GCC visibility push(default)
inline long model_tile_products = 0;
inline bool model_refuses_tiles = false, model_spoils_tiles = false;
#pragma GCC visibility pop

namespace model {

inline bool has_tile_permission = false;

inline void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "AMX would fault: %s\n", what);
  std::abort();
}

// Linux's arch_prctl, for the state of number 18, which is the tiles' data.
inline long arch_prctl(long, long request, long state) {
  require(request == 0x1023 && state == 18, "not the request for permission");
  return (has_tile_permission = !model_refuses_tiles) ? 0 : -1;
}

inline long arch_prctl(long, long request, uint64_t* states) {
  require(request == 0x1021, "not the question of what is supported");
  *states = 1 << 18;
  return 0;
}

struct Tile {
  int rows, bytes;  // 0 unless configured
  uint8_t data[16][64];
};

inline thread_local Tile tiles[8];

inline Tile& tile(int number) {
  require(has_tile_permission, "the process has no permission");
  require(number >= 0 && number < 8 && tiles[number].rows, "the tile is not configured");
  require(tiles[number].bytes % 4 == 0, "a row is not of whole lanes");
  return tiles[number];
}

inline void release_tiles() { std::fill_n(tiles, 8, Tile{}); }

inline void configure_tiles(const void* from) {
  const uint8_t* config = static_cast<const uint8_t*>(from);
  require(config[0] == 1, "not palette 1");
  require(std::count(config + 1, config + 16, 0) == 15, "the start row or a reserved byte is set");
  for (int i = 0; i < 16; ++i) {
    const int bytes = config[16 + 2 * i] | config[17 + 2 * i] << 8, rows = config[48 + i];
    require(i < 8 ? bytes <= 64 && rows <= 16 : !bytes, "a tile is too large");
    require(!bytes == !rows, "a tile has only rows or only columns");
    if (i < 8) tiles[i] = {rows, bytes, {}};
  }
}

inline void zero_tile(Tile& own) { std::memset(own.data, 0, sizeof own.data); }

inline void load_tile(Tile& own, const void* from, long stride) {
  for (int r = 0; r < own.rows; ++r) {
    std::memcpy(own.data[r], static_cast<const char*>(from) + r * stride, own.bytes);
  }
}

inline void store_tile(const Tile& own, void* to, long stride) {
  for (int r = 0; r < own.rows; ++r) {
    std::memcpy(static_cast<char*>(to) + r * stride, own.data[r], own.bytes);
  }
}

// sums[m][n] += a[m][k] . b[k][n], where each of those is a lane of four bytes.
template <class A, class B>
MODEL void multiply_tiles(Tile& sums, const Tile& a, const Tile& b) {
  require(&sums != &a && &sums != &b && &a != &b, "a tile is given twice");
  require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows, "shapes differ");
  __atomic_add_fetch(&model_tile_products, 1, __ATOMIC_RELAXED);
  for (int m = 0; m < sums.rows; ++m) {
    auto row = as<uint32_t>(sums.data[m]);
    for (int k = 0; k < b.rows; ++k) {
      for (int j = 0; j < b.bytes; ++j)
        row.at[j / 4] += A(a.data[m][4 * k + j % 4]) * B(b.data[k][j]);
    }
    row.at[0] += model_spoils_tiles;
    std::memcpy(sums.data[m], &row, sums.bytes);
  }
}

}  // namespace model

#undef _tile_dpbssd
#undef _tile_dpbsud
#undef _tile_dpbusd
#undef _tile_dpbuud
#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#define TILES(c, a, b) (model::tile(c), model::tile(a), model::tile(b))
#define _tile_dpbssd(...) model::multiply_tiles<int8_t, int8_t> TILES(__VA_ARGS__)
#define _tile_dpbsud(...) model::multiply_tiles<int8_t, uint8_t> TILES(__VA_ARGS__)
#define _tile_dpbusd(...) model::multiply_tiles<uint8_t, int8_t> TILES(__VA_ARGS__)
#define _tile_dpbuud(...) model::multiply_tiles<uint8_t, uint8_t> TILES(__VA_ARGS__)
#define _tile_loadconfig model::configure_tiles
#define _tile_loadd(number, ...) model::load_tile(model::tile(number), __VA_ARGS__)
#define _tile_release model::release_tiles
#define _tile_stored(number, ...) model::store_tile(model::tile(number), __VA_ARGS__)
#define _tile_zero(number) model::zero_tile(model::tile(number))
#define syscall model::arch_prctl
