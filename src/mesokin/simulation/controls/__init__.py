"""Control variates for the gradients of exact simulation.

The likelihood ratio estimates the derivative of a mean as Cov(ψ, Z), with Z the score. For
functions ψ of the counts Dynkin's formula gives a second estimate. With L the generator, and any
matrix K, the derivative y of E ψ follows

    y' = K y + E ∂L ψ + Cov(L ψ - K ψ, Z).

Only the last term has the noise of the score, and it is small if K ψ is close to L ψ. The linear
noise approximation is one such K for ψ up to squares. Regression on the runs gives the same where
that holds, and a better one where it does not. A poor K costs variance, and no bias.

`basis` chooses ψ, `regression` fits K, and `course` and `rest` solve for y. `calibration` then
moves the runs' scores until they give y, so that every statistic of the runs gains from it.
"""
