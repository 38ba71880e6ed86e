"""These tables list arguments to try. A call is shown only if its jaxpr holds the primitive."""

_MATRIX = (4, 4)
# The arrays that a call may read: each one's code, shape and type.
INPUTS = {
    **dict.fromkeys("xyz", ("jnp.ones((4, 4), jnp.float32)", _MATRIX, "float32")),
    **dict.fromkeys("ijk", ("jnp.ones((4, 4), jnp.int32)", _MATRIX, "int32")),
    **dict.fromkeys("uvw", ("jnp.ones(4, jnp.float32)", (4,), "float32")),
    "c": ("jnp.ones((4, 4), jnp.complex64)", _MATRIX, "complex64"),
    "mask": ("jnp.eye(4, dtype=bool)", _MATRIX, "bool"),
    "s": ("jnp.float32(2)", (), "float32"),
    "n": ("jnp.int32(1)", (), "int32"),
    "rows": ("jnp.array([2, 0, 3, 1], jnp.int32)", (4,), "int32"),
    "bits": ("jnp.zeros(4, jnp.uint32)", (4,), "uint32"),
    "image": ("jnp.ones((1, 2, 8, 8), jnp.float32)", (1, 2, 8, 8), "float32"),
    "kernel": ("jnp.ones((4, 2, 3, 3), jnp.float32)", (4, 2, 3, 3), "float32"),
    "data": ("jnp.ones(6, jnp.float32)", (6,), "float32"),
    "indices": ("jnp.array([0, 2, 1, 0, 3, 2], jnp.int32)", (6,), "int32"),
    "indptr": ("jnp.array([0, 2, 3, 5, 6], jnp.int32)", (5,), "int32"),
}
# These values are made from those arrays, inside the call.
DERIVED = {
    "ref": "jax.new_ref(x)",
    "key": "jax.random.key(n)",
    "csr": "sparse.BCSR((data, indices, indptr), shape=(4, 4))",
    "coo": "sparse.BCOO((v, i[:, :2]), shape=(4, 4))",
    "mesh": "jax.sharding.AbstractMesh((2,), ('d',), (jax.sharding.AxisType.Auto,))",
    "spmd": "jax.shard_map(mesh=mesh, in_specs=jax.P('d'), out_specs=jax.P('d'), check_vma=False)",
}
# A parameter that isn't listed below is an array. These are the first, second and third.
ARRAYS = ("xyz", "ijk", ("c", "c", "c"), "vwu", ("mask", "mask", "mask"))
_PARAMETERS = {
    "axis dimension split_axis concat_axis": ["0"],
    "axes dimensions": ["(0,)"],
    "axis_name": ["'d'"],
    "dtype index_dtype new_dtype": ["jnp.int32"],
    "shape": ["(2, 4, 4)"],
    "broadcast_dimensions": ["(1, 2)"],
    "size k permutation_size": ["4"],
    "exponent_bits mantissa_bits": ["5"],
    "new_sizes": ["(2, 8)"],
    "sizes": ["(1, 3)"],
    "permutation": ["(1, 0)"],
    "reps slice_sizes limit_indices": ["(2, 3)"],
    "start_indices": ["(n, n)", "(0, 1)"],
    "operands": ["[x, y]"],
    "padding_value": ["s"],
    "padding_config": ["[(1, 1, 0), (0, 2, 1)]"],
    "dimension_numbers": ["(((1,), (0,)), ((), ()))"],
    "perm": ["[(0, 1), (1, 0)]"],
    "taus w_vector": ["v"],
    "pivots": ["rows"],
    "ref": ["ref"],
    "mat sparr": ["csr", "coo", "x"],
    "lhs": ["x", "csr", "coo"],
    "indices": ["indices"],
    "indptr": ["indptr"],
}
PARAMETERS = {name: values for names, values in _PARAMETERS.items() for name in names.split()}

_CSR = "sparse.CSR((data, indices, indptr), shape=(4, 4))"
_WINDOW = "(2, 2), (2, 2), 'VALID'"
_MAX_POOL = f"lambda x: lax.reduce_window(x, -jnp.inf, lax.max, {_WINDOW})"
# Primitives that no function of their name makes, or whose arguments must agree with each other.
CALLS = {
    "add_any": "jax.grad(lambda s: s * s)(s)",
    "addupdate": "jax.ref.addupdate(ref, n, v)\nref[...]",
    "after_all": "lax.after_all(lax.create_token(), lax.create_token())",
    "approx_top_k": "lax.approx_max_k(x, 2)",
    "axis_index": "spmd(lambda x: x + lax.axis_index('d'))(x)",
    "bcoo_dot_general_sampled": (
        "sparse.bcoo_dot_general_sampled(x, y, i[:, :2], dimension_numbers=(([1], [0]), ([], [])))"
    ),
    "bcoo_fromdense": "sparse.bcoo_fromdense(x, nse=6).data",
    "bcoo_spdot_general": "(coo @ coo).data",
    "bcoo_sum_duplicates": "sparse.bcoo_sum_duplicates(coo, nse=4).data",
    "bcsr_fromdense": "sparse.bcsr_fromdense(x, nse=6).data",
    "cond": "lax.cond(s > 0, lax.sin, lax.cos, x)",
    "conv_general_dilated": "lax.conv_general_dilated(image, kernel, (1, 1), 'SAME')",
    "copy": "jnp.copy(x)",
    "csr_matmat": f"sparse.csr_matmat({_CSR}, x)",
    "csr_matvec": f"sparse.csr_matvec({_CSR}, v)",
    "csr_todense": f"sparse.csr_todense({_CSR})",
    "custom_jvp_call": "jax.nn.relu(x)",
    "custom_linear_solve": (
        "lax.custom_linear_solve(lambda v: s * v, v, lambda _, b: b / s, symmetric=True)"
    ),
    "debug_print": "jax.debug.print('{}', x)",
    "dynamic_update_slice": "lax.dynamic_update_slice(x, v[None], (n, n))",
    "empty_ref": "jax.ref.empty_ref(jax.typeof(x))[...]",
    "fft": "jnp.fft.fft(c)",
    "gather": "x[rows]",
    "get": "jax.ref.get(ref, n)",
    "integer_pow": "lax.integer_pow(x, 3)",
    "jit": "jax.jit(lax.sin)(x)",
    "new_ref": "jax.new_ref(x)[...]",
    "polynomial": "lax.polynomial(x, [1.0, 2.0, 3.0])",
    "ragged_all_to_all": (
        "spmd(lambda x, y, r: lax.ragged_all_to_all(x, y, r, r, r, r, axis_name='d'))(x, y, rows)"
    ),
    "random_bits": "jax.random.bits(key, (4,))",
    "random_fold_in": "jax.random.fold_in(key, n)",
    "random_seed": "jax.random.key(n)",
    "random_split": "jax.random.split(key)",
    "random_unwrap": "jax.random.key_data(key)",
    "random_wrap": "jax.random.wrap_key_data(bits[:2])",
    "reduce": "lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (0,))",
    "reduce_scatter": "spmd(lambda x: lax.psum_scatter(x, 'd'))(x)",
    "reduce_window": f"lax.reduce_window(x, 1.0, lax.mul, {_WINDOW})",
    "reduce_window_max": f"lax.reduce_window(x, -jnp.inf, lax.max, {_WINDOW})",
    "reduce_window_min": f"lax.reduce_window(x, jnp.inf, lax.min, {_WINDOW})",
    "reduce_window_sum": f"lax.reduce_window(x, 0.0, lax.add, {_WINDOW})",
    "regularized_incomplete_beta": "lax.betainc(x, y, z)",
    "remat2": "jax.checkpoint(lax.sin)(x)",
    "rng_bit_generator": "lax.rng_bit_generator(bits, (4, 4))",
    "rng_uniform": "lax.rng_uniform(0.0, s, (4, 4))",
    "scan": "lax.scan(lambda total, row: (total + row, total * row), v, x)",
    "scatter": "x.at[rows].set(y)",
    "scatter-add": "x.at[rows].add(y)",
    "scatter-max": "x.at[rows].max(y)",
    "scatter-min": "x.at[rows].min(y)",
    "scatter-mul": "x.at[rows].multiply(y, unique_indices=True)",
    "scatter-sub": "x.at[rows].subtract(y)",
    "select_and_gather_add": f"jax.jvp({_MAX_POOL}, (x,), (y,))[1]",
    "select_and_scatter_add": f"jax.vjp({_MAX_POOL}, x)[1](y[:2, :2])",
    "select_n": "lax.select_n(mask, x, y)",
    "shard_map": "spmd(lax.sin)(x)",
    "sharding_constraint": "lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P('d')))",
    "squeeze": "lax.squeeze(image, (0,))",
    "swap": "old = jax.ref.swap(ref, n, v)\nold, ref[...]",
    "top_k": "lax.top_k(x, 2)",
    "tridiagonal_solve": "lax.linalg.tridiagonal_solve(u, v, w, x)",
    "while": "lax.while_loop(lambda s: s < 100, lambda s: s * s, s)",
}
