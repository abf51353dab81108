"""Example programs. Run `python -m lampjax.examples.NAME` for digits, text, chat or finetune."""
