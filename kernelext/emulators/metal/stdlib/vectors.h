// This file defines Metal's vectors, swizzles and matrices.
#pragma once
#include "abi.h"
#include "scalars.h"

namespace emu {

// `v.zx` is translated to `v[Read<2, 0>()]`, or to `v[Write<2, 0>()]` before an assignment.
template <int... I>
struct Read {};
template <int... I>
struct Write {};

template <class T, int N>
struct Fields;
template <class T>
struct Fields<T, 2> {
  union { T x, r; };
  union { T y, g; };
};
template <class T>
struct Fields<T, 3> {
  union { T x, r; };
  union { T y, g; };
  union { T z, b; };
};
template <class T>
struct Fields<T, 4> {
  union { T x, r; };
  union { T y, g; };
  union { T z, b; };
  union { T w, a; };
};

template <class T>
concept Scalar = metal::is_scalar_v<T>;
template <class T>
concept Vector = requires { T::lanes; };
template <class T>
concept Number = Scalar<T> || Vector<T>;

template <class T>
constexpr int lanes_of = 1;
template <Vector T>
constexpr int lanes_of<T> = T::lanes;

template <class T>
constexpr auto lane(T value, int i) {
  if constexpr (Vector<T>) return value[i];
  else return value;
}

template <class V, int... I>
struct Swizzle;

template <class T, int N, bool Packed>
struct alignas(sizeof(T) * (Packed ? 1 : N == 3 ? 4 : N)) Vec : Fields<T, N> {
  using Element = T;
  static constexpr int lanes = N;

  Vec() = default;
  template <Scalar S>
  constexpr Vec(S all) {
    for (int i = 0; i < N; i++) set(i, T(all));
  }
  template <class U, bool P>
  constexpr explicit(!std::is_same_v<T, U>) Vec(Vec<U, N, P> other) {
    for (int i = 0; i < N; i++) set(i, T(other[i]));
  }
  template <Number... Parts>
    requires(sizeof...(Parts) > 1 && (lanes_of<Parts> + ...) == N)
  constexpr Vec(Parts... parts) {
    int at = 0;
    auto append = [&](auto part) {
      for (int i = 0; i < lanes_of<decltype(part)>; i++) set(at++, T(lane(part, i)));
    };
    (append(parts), ...);
  }

  constexpr const T& operator[](int i) const {
    if (uint(i) >= N) emu_no_component(i, N);
    if constexpr (N > 3) if (i == 3) return this->w;
    if constexpr (N > 2) if (i == 2) return this->z;
    return i ? this->y : this->x;
  }
  constexpr T& operator[](int i) { return const_cast<T&>(static_cast<const Vec&>(*this)[i]); }

  template <int... I>
  constexpr Vec<T, sizeof...(I), false> operator[](Read<I...>) const {
    static_assert(((I < N) && ...), "this swizzle names a component that the vector doesn't have");
    return {(*this)[I]...};
  }
  template <int... I>
  constexpr Swizzle<Vec, I...> operator[](Write<I...>) {
    static_assert(((I < N) && ...), "this swizzle names a component that the vector doesn't have");
    return {*this};
  }

 private:
  // In a constant expression, only assignment by name makes a union's member the active one.
  constexpr void set(int i, T value) {
    if (i == 0) this->x = value;
    if (i == 1) this->y = value;
    if constexpr (N > 2) if (i == 2) this->z = value;
    if constexpr (N > 3) if (i == 3) this->w = value;
  }
};

template <class V, int... I>
struct Swizzle {
  using Value = Vec<typename V::Element, sizeof...(I), false>;
  V& whole;
  constexpr Value operator=(Value value) {
    int at = 0;
    ((whole[I] = value[at++]), ...);
    return value;
  }
};

// This finds the vector type among the arguments, which scalars are broadcast to.
template <class First, class... Rest>
constexpr auto widest(First first, Rest... rest) {
  if constexpr (Vector<First>) return Vec<typename First::Element, First::lanes, false>(first);
  else return widest(rest...);
}

template <class... A>
concept Lanewise = (Number<A> && ...) && (Vector<A> || ...);

// Applies `f` to each lane. The result's elements are `R`, or by default those of the arguments.
template <class R = void, class F, class... A>
constexpr auto map(F f, A... arguments) {
  using V = decltype(widest(arguments...));
  using Element = std::conditional_t<std::is_void_v<R>, typename V::Element, R>;
  static_assert((std::is_convertible_v<A, V> && ...), "these vectors' types don't match");
  Vec<Element, V::lanes, false> result(0);
  for (int i = 0; i < V::lanes; i++) result[i] = Element(f(V(arguments)[i]...));
  return result;
}

#define EMU_BINARY(op, R)                                      \
  template <class A, class B>                                  \
    requires Lanewise<A, B>                                    \
  constexpr auto operator op(A a, B b) {                       \
    return map<R>([](auto x, auto y) { return x op y; }, a, b); \
  }
#define EMU_ARITHMETIC(op)                                     \
  EMU_BINARY(op, void)                                         \
  template <Vector A, Number B>                                \
  constexpr A& operator op##=(A& a, B b) {                     \
    return a = a op b;                                         \
  }                                                            \
  template <class V, int... I, Number B>                       \
  constexpr auto operator op##=(Swizzle<V, I...> a, B b) {     \
    return a = a.whole[Read<I...>()] op b;                     \
  }
EMU_ARITHMETIC(+) EMU_ARITHMETIC(-) EMU_ARITHMETIC(*) EMU_ARITHMETIC(/) EMU_ARITHMETIC(%)
EMU_ARITHMETIC(&) EMU_ARITHMETIC(|) EMU_ARITHMETIC(^) EMU_ARITHMETIC(<<) EMU_ARITHMETIC(>>)
EMU_BINARY(==, bool) EMU_BINARY(!=, bool) EMU_BINARY(<, bool) EMU_BINARY(<=, bool)
EMU_BINARY(>, bool) EMU_BINARY(>=, bool) EMU_BINARY(&&, bool) EMU_BINARY(||, bool)

#define EMU_STEP(op)                                       \
  template <Vector V>                                      \
  constexpr V& operator op##op(V& v) { return v op##= 1; } \
  template <Vector V>                                      \
  constexpr V operator op##op(V& v, int) { V old = v; return v = v op 1, old; }
EMU_STEP(+) EMU_STEP(-)

template <Vector V>
constexpr auto operator-(V v) { return map([](auto x) { return -x; }, v); }
template <Vector V>
constexpr auto operator+(V v) { return v; }
template <Vector V>
constexpr auto operator~(V v) { return map([](auto x) { return ~x; }, v); }
template <Vector V>
constexpr auto operator!(V v) { return map<bool>([](auto x) { return !x; }, v); }

}  // namespace emu

namespace metal {

template <class T, int N>
using vec = emu::Vec<T, N, false>;
template <class T, int N>
using packed_vec = emu::Vec<T, N, true>;

template <class T, int Columns, int Rows = Columns>
struct matrix {
  using Column = vec<T, Rows>;
  Column columns[Columns];

  matrix() = default;
  explicit matrix(T diagonal) {
    for (int c = 0; c < Columns; c++)
      for (int r = 0; r < Rows; r++) columns[c][r] = r == c ? diagonal : T(0);
  }
  template <emu::Vector... V>
    requires(sizeof...(V) == Columns)
  constexpr matrix(V... given) : columns{given...} {}
  template <emu::Scalar... S>
    requires(sizeof...(S) == Columns * Rows)
  matrix(S... given) {
    int at = 0;
    ((columns[at / Rows][at % Rows] = T(given), at++), ...);
  }
  constexpr Column& operator[](int c) { return columns[c]; }
  constexpr const Column& operator[](int c) const { return columns[c]; }

  friend Column operator*(matrix m, vec<T, Columns> v) {
    Column sum(0);
    for (int c = 0; c < Columns; c++) sum += m[c] * v[c];
    return sum;
  }
  friend vec<T, Columns> operator*(Column v, matrix m) { return transpose(m) * v; }
  template <int K>
  matrix<T, K, Rows> operator*(matrix<T, K, Columns> other) const {
    matrix<T, K, Rows> product;
    for (int c = 0; c < K; c++) product[c] = *this * other[c];
    return product;
  }
  template <emu::Scalar S>
  matrix operator*(S scale) const {
    matrix scaled = *this;
    for (Column& column : scaled.columns) column *= scale;
    return scaled;
  }
  template <emu::Scalar S>
  friend matrix operator*(S scale, matrix m) { return m * scale; }
  template <class Other>
  matrix& operator*=(Other other) { return *this = *this * other; }
  matrix& operator-=(matrix other) { return *this += other * -1; }
  matrix& operator+=(matrix other) {
    for (int c = 0; c < Columns; c++) columns[c] += other[c];
    return *this;
  }
  friend matrix operator+(matrix a, matrix b) { return a += b; }
  friend matrix operator-(matrix a, matrix b) { return a -= b; }
};

template <class T, int Columns, int Rows>
matrix<T, Rows, Columns> transpose(matrix<T, Columns, Rows> m) {
  matrix<T, Rows, Columns> turned;
  for (int c = 0; c < Columns; c++)
    for (int r = 0; r < Rows; r++) turned[r][c] = m[c][r];
  return turned;
}

template <class T, int N>
T determinant(matrix<T, N, N> m) {
  if constexpr (N == 2) {
    return m[0].x * m[1].y - m[1].x * m[0].y;
  } else {
    T sum = 0;
    for (int skipped = 0; skipped < N; skipped++) {
      matrix<T, N - 1> rest;
      for (int c = 0; c < N - 1; c++)
        for (int r = 0; r < N - 1; r++) rest[c][r] = m[c + (c >= skipped)][r + 1];
      sum += (skipped % 2 ? -m[skipped].x : m[skipped].x) * determinant(rest);
    }
    return sum;
  }
}

#define EMU_MATRICES(T, C) \
  using T##C##x2 = matrix<T, C, 2>; using T##C##x3 = matrix<T, C, 3>; using T##C##x4 = matrix<T, C, 4>;
EMU_MATRICES(float, 2) EMU_MATRICES(float, 3) EMU_MATRICES(float, 4)
EMU_MATRICES(half, 2) EMU_MATRICES(half, 3) EMU_MATRICES(half, 4)

}  // namespace metal

#define EMU_VECTOR(T, N) using T##N = metal::vec<T, N>; using packed_##T##N = metal::packed_vec<T, N>;
#define EMU_VECTORS(T) EMU_VECTOR(T, 2) EMU_VECTOR(T, 3) EMU_VECTOR(T, 4)
EMU_VECTORS(bool) EMU_VECTORS(char) EMU_VECTORS(uchar) EMU_VECTORS(short) EMU_VECTORS(ushort)
EMU_VECTORS(int) EMU_VECTORS(uint) EMU_VECTORS(long) EMU_VECTORS(ulong)
EMU_VECTORS(half) EMU_VECTORS(bfloat) EMU_VECTORS(float)
