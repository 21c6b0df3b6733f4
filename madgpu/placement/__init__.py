"""Pure decisions: which device, which rows, which trial goes where."""
