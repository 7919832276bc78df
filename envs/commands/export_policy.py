"""Writes a saved policy as an ONNX model, from raw observations to actions in the data's units."""

import sys
from dataclasses import dataclass
from pathlib import Path

import tyro

from envs.commands.onnx_model import create_onnx_model
from envs.files import open_atomic
from envs.policy import Policy


@dataclass(frozen=True)
class Args:
    policy: tyro.conf.Positional[Path]  # A policy's safetensors file
    out: tyro.conf.Positional[Path]  # The .onnx file to write


def export_policy(args: Args) -> None:
    if args.out.suffix.lower() != ".onnx":
        raise ValueError(f"the second argument must name an .onnx file, not {args.out}")
    model = create_onnx_model(Policy.load(args.policy))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(args.out) as file:
        file.write(model.SerializeToString())
    input_names = ", ".join(value.name for value in model.graph.input)
    output_names = ", ".join(value.name for value in model.graph.output)
    print(f"Saved {args.out}. Inputs: {input_names}. Outputs: {output_names}.")


def main() -> None:
    try:
        export_policy(tyro.cli(Args, description=__doc__))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
