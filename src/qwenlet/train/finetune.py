"""The job behind `qwenlet finetune`."""

from qwenlet.core.json import Json
from qwenlet.train.session import Session

SAMPLE_SIZE = 64  # of the training examples, to check on when none is held out


def finetune(session: Session) -> Json:
    examples, held_out = ([e for row in rows for e in row] for rows in session.read(session.encoder.examples))
    from qwenlet.train.loop import Phase  # torch is slow to import, and bad rows should not wait for it
    from qwenlet.train.losses import Objective

    with session.processes() as accelerator:
        _, trainer = session.trainer(accelerator, examples)
        checked, objective = held_out or examples[:SAMPLE_SIZE], Objective()
        trainer.check("before", checked, objective)
        phase = Phase("training", examples, session.epochs, objective)
        trainer.train(phase, lambda: trainer.check(None, held_out, objective) if held_out else None)
        trainer.check("after", checked, objective)
        return trainer.finish(held_out=len(held_out), loss_kind="cross-entropy")
