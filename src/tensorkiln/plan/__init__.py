"""What the compiler hands to the runtime, as plain data, and its file format."""

import copyreg

from tensorkiln.plan.sizes import Atom

# An atom caches a set that holds itself, which pickle can't rebuild. Plans travel to workers pickled.
copyreg.pickle(Atom, lambda atom: (Atom, (atom.kind, atom.operands, atom.low, atom.high, atom.name, atom.typical)))
