from madgpu.protocol import PIECE_BYTES
from madgpu.worker.rows import pieces


def test_pieces_keep_their_bound_with_many_classes():
    # A row of 50,000 probabilities.
    literals = [b"%d" % row + b"0.123456789," * 50_000 for row in range(40)]
    made = list(pieces(literals))
    assert max(map(len, made)) <= PIECE_BYTES
    assert b"\0".join(made).split(b"\0") == literals
