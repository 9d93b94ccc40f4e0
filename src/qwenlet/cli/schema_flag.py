from qwenlet.cli.inputs import schema_from_flag as schema_from_flag
