"""Forms: compact ways to hold one parameter's gradient for each example.

Every form has two methods. `squares` gives each example's squared norm, and any safety margins for rounding.
`add_to` multiplies each example's gradient by its scale, and adds it to a total. An example whose scale is
zero adds zero, even if its gradient is not finite. A matrix's gradients may end in rows of padding, which the
total does not have.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Jit = Callable[[Callable[..., Any]], Callable[..., Any]]
Squares = tuple[Tensor, Tensor | None]  # the squared norms, and the two margins of `_ghost_squares`
_CANCELLING = 32  # the margin for terms that cancel in a squared norm, in units of machine epsilon


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


class Runner:
    """Runs the functions of one clipped sum, compiled if `jit` compiles."""

    def __init__(self, jit: Jit = uncompiled) -> None:
        self.jit = jit
        self._last: tuple[Any, Any, Any] = None, None, None

    def shared(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Call `function`, or reuse its last result. Query, key and value layers all have the same input."""
        key = function, [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]
        if key != self._last[0]:  # Holding the arguments keeps their addresses from being used again.
            self._last = key, function(*tensors), tensors
        return self._last[1]


class Dense(NamedTuple):
    """Gradients held in full."""

    each_B: Tensor

    def squares(self, run: Runner) -> Squares:
        return run.jit(squared_norms)(self.each_B), None

    def add_to(self, total: Tensor, scale_B: Tensor, run: Runner) -> None:
        run.jit(_add_scaled)(total, self.each_B, scale_B)


class Outer(NamedTuple):
    """Each example's gradient is the product LᵀR, which is never formed. This is known as ghost clipping.

    In a linear layer, L is the output's gradient and R is the input.
    """

    left_BSM: Tensor
    right_BSN: Tensor

    def squares(self, run: Runner) -> Squares:
        roundoff = torch.finfo(self.right_BSN.dtype).eps / 2
        return run.jit(_ghost_squares)(_gram(self.left_BSM), run.shared(_gram, self.right_BSN), roundoff)

    def add_to(self, total: Tensor, scale_B: Tensor, run: Runner) -> None:
        """The same matrix product as in ordinary training, with the scales folded into R."""
        left_BSM = self.left_BSM if isinstance(self, Saturated) else run.jit(_kept)(self.left_BSM, scale_B)
        left = left_BSM.flatten(0, 1).T
        right = run.shared(run.jit(_scaled), self.right_BSN, scale_B).to(left.dtype).flatten(0, 1)
        if len(left) == len(total) and left.dtype == total.dtype:
            total.addmm_(left, right)
        elif len(left) == len(total) and left.is_cuda:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            total.add_(fp32_product(left, right)[: len(total)])

    def cheapest(self) -> "Outer | Dense":
        """Keep this form, or multiply it out if that is cheaper for these sizes."""
        _, rows, left = self.left_BSM.shape
        right = self.right_BSN.shape[2]
        return self if cheaper_as_ghost(left, right, rows) else Dense(self.left_BSM.mT @ self.right_BSN)


class Saturated(Outer):
    """An `Outer` whose L is known to be finite. Zeros in R then leave an example out, with no copy of L."""


class Rows(NamedTuple):
    """An embedding table's gradients: one vector for each row that was looked up."""

    ids_BS: Tensor
    g_BSD: Tensor

    def squares(self, run: Runner) -> Squares:
        """A repeated token's gradients add up in one row before they are squared."""
        first_BS = torch.searchsorted(self.ids_BS.sort().values, self.ids_BS)
        return Dense(Rows(first_BS, self.g_BSD).add_into(torch.zeros_like(self.g_BSD))).squares(run)

    def add_to(self, total: Tensor, scale_B: Tensor, run: Runner) -> None:
        run.jit(_add_rows)(total, *self, scale_B)

    def add_into(self, each_BVD: Tensor) -> Tensor:
        return each_BVD.scatter_add_(1, self.ids_BS[..., None].expand_as(self.g_BSD), self.g_BSD)


class Tied(NamedTuple):
    """One matrix used as output projection and as embedding table."""

    projection: Outer | Dense
    table: Rows

    def squares(self, run: Runner) -> Squares:
        square_B, margins_2B = self.projection.squares(run)
        table_B, _ = self.table.squares(run)
        if margins_2B is None:
            cancelling_B = _CANCELLING * torch.finfo(square_B.dtype).eps * (square_B + table_B)
            margins_2B = torch.stack([torch.zeros_like(cancelling_B), cancelling_B])
        cross = _dense_cross_term if isinstance(self.projection, Dense) else _ghost_cross_term
        return square_B + 2 * run.jit(cross)(*self.projection, *self.table) + table_B, margins_2B

    def add_to(self, total: Tensor, scale_B: Tensor, run: Runner) -> None:
        self.projection.add_to(total, scale_B, run)
        self.table.add_to(total, scale_B, run)


Form = Dense | Outer | Rows | Tied


def cheaper_as_ghost(left: int, right: int, rows: int) -> bool:
    """Whether an `Outer` of these sizes is cheaper than a `Dense`, in time or by far in memory.

    Its Gram matrices take 2·rows²·(left + right) operations for each example. A dense gradient is written
    once and read twice, which takes about as long as 400 operations for each entry.
    """
    ghost_size = rows * (left + right)
    direct_size = left * right
    return 2 * rows * ghost_size < 400 * direct_size or direct_size > 2 * ghost_size


def combined(uses: Sequence[Form]) -> Form:
    """Add up the forms from all the uses of one parameter. Forms of one kind are concatenated along S."""
    dense = [use.each_B for use in uses if isinstance(use, Dense)]
    outer = _joined([use for use in uses if isinstance(use, Outer)])
    rows = _joined([use for use in uses if isinstance(use, Rows)])
    if outer:
        outer = outer.cheapest()
    if isinstance(outer, Dense):
        dense.append(outer.each_B)
        outer = None
    if not dense:
        return Tied(outer, rows) if outer and rows else outer or rows
    if outer:
        dense.append(fp32_product(outer.left_BSM.mT, outer.right_BSN))
    if len(dense) == 1:
        return Tied(Dense(dense[0]), rows) if rows else Dense(dense[0])
    each_B = sum(dense[1:], at_least_fp32(dense[0]))
    return Dense(rows.add_into(each_B) if rows else each_B)


def saturated(x: Tensor) -> Tensor:
    """Replace NaN and infinity by a finite number whose square overflows, so that a norm still shows it."""
    huge = torch.finfo(x.dtype).max ** 0.75
    return torch.where(x.abs() < huge, x, huge)


def squared_norms(each_B: Tensor) -> Tensor:
    """Each example's squared norm. It is summed row by row, since a long float32 sum comes out too small."""
    dtype = torch.promote_types(each_B.dtype, torch.float32)
    rows = torch.linalg.vector_norm(each_B if each_B.dim() > 1 else each_B[:, None], dim=-1, dtype=dtype)
    return rows.square().reshape(len(each_B), -1).sum(1)


def at_least_fp32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """A matrix product whose result is never rounded below float32."""
    # The compiler turns an outer product into a multiplication, and forgets `out_dtype`.
    if left.is_cuda and left.dtype == torch.bfloat16 and left.shape[-1] > 1:
        return (torch.bmm if left.dim() == 3 else torch.mm)(left, right, out_dtype=torch.float32)
    return at_least_fp32(left) @ at_least_fp32(right)


def _gram(x_BSD: Tensor) -> list[Tensor]:
    """XXᵀ. Where that saves time, as three of its four blocks: the upper left, lower left and lower right."""
    half = x_BSD.shape[1] // 2
    if half < (32 if x_BSD.is_cpu else 256):
        return [fp32_product(x_BSD, x_BSD.mT)]
    left = fp32_product(x_BSD, x_BSD[:, :half].mT)
    corner = fp32_product(x_BSD[:, half:], x_BSD[:, half:].mT)
    return [left[:, :half], left[:, half:], corner]


def _ghost_squares(left: list[Tensor], right: list[Tensor], roundoff: float) -> Squares:
    """‖LᵀR‖² = ⟨LLᵀ, RRᵀ⟩ from the Gram matrices' blocks, and two margins.

    `add_to` rounds scale × R to R's precision, with relative error at most u. That moves LᵀR by at most
    u‖R‖_F‖L‖₂, where ‖L‖₂² ≤ ‖LLᵀ‖_F. The first margin is that bound squared, to be added to the norm.
    The second, to be added to the squared norm, is for rounding in the Gram matrices: it follows their
    diagonals, and dwarfs the result if the rows nearly cancel.
    """

    def inner(one: list[Tensor], other: list[Tensor]) -> Tensor:
        first, *rest = [(a * b).sum((1, 2)) for a, b in zip(one, other, strict=True)]
        return first + 2 * rest[0] + rest[1] if rest else first

    def diagonal(gram: list[Tensor]) -> Tensor:
        return torch.cat([block.diagonal(dim1=1, dim2=2) for block in gram[::2]], 1)

    left_BS, right_BS = diagonal(left), diagonal(right)
    scaling_B = roundoff**2 * right_BS.sum(1) * inner(left, left).sqrt()
    cancelling_B = _CANCELLING * torch.finfo(left_BS.dtype).eps * (left_BS * right_BS).sum(1)
    return inner(left, right), torch.stack([scaling_B, cancelling_B])


def _ghost_cross_term(left_BKV: Tensor, right_BKD: Tensor, ids_BS: Tensor, g_BSD: Tensor) -> Tensor:
    at_ids_BKS = left_BKV.gather(2, ids_BS[:, None, :].expand(-1, left_BKV.shape[1], -1))
    return (at_ids_BKS * (right_BKD.to(g_BSD.dtype) @ g_BSD.mT)).sum((1, 2))


def _dense_cross_term(each_BVD: Tensor, ids_BS: Tensor, g_BSD: Tensor) -> Tensor:
    return (each_BVD.gather(1, ids_BS[..., None].expand_as(g_BSD)) * g_BSD).sum((1, 2))


def _add_scaled(total: Tensor, each_B: Tensor, scale_B: Tensor) -> None:
    each_BN = at_least_fp32(_kept(each_B, scale_B)).reshape(len(scale_B), -1)[:, : total.numel()]
    if torch.compiler.is_compiling() or not total.is_contiguous():  # Compiled, this reads them once.
        total.add_((each_BN * scale_B[:, None]).sum(0).view(total.shape))
    else:
        total.view(-1).addmv_(each_BN.T, scale_B)


def _add_rows(total: Tensor, ids_BS: Tensor, g_BSD: Tensor, scale_B: Tensor) -> None:
    total.index_add_(0, ids_BS.flatten(), _scaled(g_BSD, scale_B).flatten(0, 1).to(total.dtype))


def _joined(uses: Sequence[Any]) -> Any:
    if len(uses) < 2:
        return uses[0] if uses else None
    kind = Outer if isinstance(uses[0], Outer) else Rows
    return kind(*(torch.cat(parts, 1) for parts in zip(*uses, strict=True)))


def _scaled(x_BSD: Tensor, scale_B: Tensor) -> Tensor:
    return (_kept(x_BSD, scale_B) * scale_B[:, None, None]).to(x_BSD.dtype)


def _kept(each_B: Tensor, scale_B: Tensor) -> Tensor:
    """Zero the examples whose scale is zero. Multiplying would not do, since 0 × NaN is NaN."""
    if each_B.is_cpu and not torch.compiler.is_compiling() and scale_B.all():
        return each_B  # On a CPU this check waits for nothing, and it saves a copy.
    return torch.where(scale_B.view(-1, *[1] * (each_B.dim() - 1)) > 0, each_B, 0)
