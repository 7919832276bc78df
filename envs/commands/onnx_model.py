"""Translates a Policy into an ONNX graph. Each function mirrors the NumPy method that its docstring names."""

import math

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from envs.history import HistoryEncoder
from envs.policy import Policy
from envs.scaling import Scaling
from envs.support import Support

# Those of ONNX 1.4, the first with Where and IsNaN. The lower they are, the more runtimes load the model.
OPSET = 9
IR_VERSION = 4
ACTIVATION_OPERATORS = {"relu": "Relu", "leaky_relu": "LeakyRelu", "elu": "Elu", "tanh": "Tanh"}


class GraphBuilder:
    """Collects nodes. A string is the name of a value in the graph, and any other operand a float32 constant."""

    def __init__(self) -> None:
        self.graph = helper.make_graph([], "policy", [], [])

    def add_input(self, name: str, dtype: DTypeLike, *shape: int) -> str:
        self.graph.input.append(create_value_info(name, dtype, shape))
        return name

    def add_output(self, name: str, value: str, dtype: DTypeLike, *shape: int) -> None:
        self.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.graph.output.append(create_value_info(name, dtype, shape))

    def add_constant(self, value: ArrayLike, dtype: DTypeLike = np.float32) -> str:
        name = f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def apply(self, operator: str, *operands: str | ArrayLike, **attributes: int | list[int]) -> str:
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = f"{operator}_{len(self.graph.node)}"
        node = helper.make_node(operator, inputs, [output])
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attributes.items())
        self.graph.node.append(node)
        return output

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.apply("Cast", value, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def slice(self, value: str, axis: int, start: int, end: int) -> str:
        return self.apply("Slice", value, axes=[axis], starts=[start], ends=[end])

    def reshape(self, value: str, *shape: int) -> str:
        """Keeps the batch axis."""
        return self.apply("Reshape", value, self.add_constant([0, *shape], np.int64))

    def clip(self, value: str, low: str | ArrayLike, high: str | ArrayLike) -> str:
        """Ignores a bound that is NaN, and keeps a value that is."""
        raised = self.apply("Where", self.apply("Less", value, low), low, value)
        return self.apply("Where", self.apply("Greater", raised, high), high, raised)

    def is_non_finite(self, value: str) -> str:
        return self.apply("IsNaN", self.cast(self.apply("Sub", value, value), np.float32))

    def replace_non_finite(self, value: str, replacement: str) -> str:
        return self.apply("Where", self.is_non_finite(value), replacement, value)

    def reduce_any(self, flags: str, keepdims: bool) -> str:
        """Over the columns of a matrix."""
        count = self.apply("ReduceSum", self.cast(flags, np.float32), axes=[1], keepdims=int(keepdims))
        return self.apply("Greater", count, 0)


def create_value_info(name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["batch", *shape])


def add_obs_scaling(builder: GraphBuilder, scaling: Scaling, obs: str) -> str:
    """Scaling.scale_obs."""
    deviation = builder.apply("Sub", obs, builder.add_constant(scaling.obs_mean, scaling.obs_dtype))
    scaled = builder.apply("Div", deviation, builder.add_constant(scaling.obs_std, scaling.obs_dtype))
    return builder.apply("Cast", scaled, to=TensorProto.FLOAT)


def add_activation(builder: GraphBuilder, activation: str, x: str) -> str:
    """envs.policy.ACTIVATIONS."""
    if activation == "silu":
        return builder.apply("Mul", x, builder.apply("Sigmoid", x))
    if activation == "gelu":  # The Gelu operator needs opset 20. (1 + tanh(y)) / 2 is sigmoid(2 y).
        cubic = builder.apply("Add", x, builder.apply("Mul", builder.apply("Pow", x, 3), 0.044715))
        gate = builder.apply("Sigmoid", builder.apply("Mul", cubic, 2 * math.sqrt(2 / math.pi)))
        return builder.apply("Mul", x, gate)
    return builder.apply(ACTIVATION_OPERATORS[activation], x)


def add_network(builder: GraphBuilder, policy: Policy, network_obs: str) -> str:
    """Policy.compute_scaled_action, then Scaling.unscale_action."""
    *hidden_layers, output_layer = policy.layers
    hidden = network_obs
    for weight, bias in hidden_layers:
        hidden = add_activation(builder, policy.activation, builder.apply("Gemm", hidden, weight, bias))
    scaled_action = builder.apply("Tanh", builder.apply("Gemm", hidden, *output_layer))
    low, high = policy.scaling.action_low, policy.scaling.action_high
    above_low = builder.apply("Mul", builder.apply("Add", scaled_action, 1), (high - low) / 2)
    return builder.clip(builder.apply("Add", above_low, low), low, high)


def add_outside_flag(builder: GraphBuilder, support: Support, scaled_obs: str) -> str:
    """The negation of Support.contains."""
    whitened = builder.apply("MatMul", scaled_obs, support.whitening)
    partial_distances = builder.apply("Gemm", whitened, -2 * support.centres.T, np.square(support.centres).sum(axis=1))
    squared_distance = builder.apply(
        "Add",
        builder.apply("ReduceMin", partial_distances, axes=[1]),
        builder.apply("ReduceSumSquare", whitened, axes=[1]),
    )
    violations = [
        builder.apply("Greater", squared_distance, 1),
        builder.apply("Less", scaled_obs, support.low),
        builder.apply("Greater", scaled_obs, support.high),
        builder.is_non_finite(scaled_obs),
    ]
    return builder.reduce_any(builder.apply("Concat", *violations, axis=1), keepdims=False)


def add_history_scaling(builder: GraphBuilder, scaling: Scaling, history: str) -> str:
    """Scaling.scale_obs and Scaling.scale_action, on the columns of a history."""
    obs_size = len(scaling.obs_mean)
    low, high = scaling.action_low, scaling.action_high
    past_obs = add_obs_scaling(builder, scaling, builder.slice(history, 2, 0, obs_size))
    raw_actions = builder.cast(builder.slice(history, 2, obs_size, obs_size + len(low)), np.float32)
    above_low = builder.apply("Div", builder.apply("Sub", raw_actions, low), (high - low) / 2)
    past_actions = builder.clip(builder.apply("Sub", above_low, 1), -1, 1)
    return builder.apply("Concat", past_obs, past_actions, axis=2)


def add_backfill(builder: GraphBuilder, history: str, current_row: str, lag_count: int) -> str:
    """envs.history.backfill_history, in passes that each double the distance from which a value is copied."""
    filled = builder.apply("Concat", history, current_row, axis=1)
    for pass_index in range(lag_count.bit_length()):
        newer_indices = np.minimum(np.arange(lag_count + 1) + 2**pass_index, lag_count)
        newer_rows = builder.apply("Gather", filled, builder.add_constant(newer_indices, np.int64), axis=1)
        filled = builder.replace_non_finite(filled, newer_rows)
    return builder.slice(filled, 1, 0, lag_count)


def add_history_encoder(
    builder: GraphBuilder, scaling: Scaling, encoder: HistoryEncoder, scaled_obs: str, history: str
) -> str:
    """Scaling.compute_network_obs."""
    if not encoder.feature_count:
        return scaled_obs
    action_size = len(scaling.action_low)
    row_size = len(scaling.obs_mean) + action_size
    predicted_lags = builder.apply("Gemm", scaled_obs, encoder.regression, encoder.mean.ravel())
    predicted_action = builder.slice(predicted_lags, 1, encoder.mean.size - action_size, encoder.mean.size)
    current_row = builder.apply("Concat", scaled_obs, builder.clip(predicted_action, -1, 1), axis=1)
    scaled_history = add_history_scaling(builder, scaling, history)
    filled = add_backfill(builder, scaled_history, builder.reshape(current_row, 1, row_size), encoder.lag_count)

    lags = builder.reshape(builder.slice(filled, 2, row_size - len(encoder.std), row_size), encoder.mean.size)
    residual = builder.apply("Div", builder.apply("Sub", lags, predicted_lags), np.tile(encoder.std, encoder.lag_count))
    return builder.apply("Concat", scaled_obs, builder.apply("MatMul", residual, encoder.whitening), axis=1)


def add_controller(builder: GraphBuilder, policy: Policy, encoder: HistoryEncoder, obs: str, scaled_obs: str) -> None:
    """HistoryController.__call__, with its history as an input and an output."""
    scaling = policy.scaling
    lag_count = encoder.lag_count
    obs_size = len(scaling.obs_mean)
    action_size = len(scaling.action_low)
    row_size = obs_size + action_size
    history = builder.add_input("history", policy.dtype, lag_count, row_size)
    applied_action = builder.add_input("applied_actions", np.float32, action_size)
    history = builder.replace_non_finite(history, builder.add_constant(np.nan, policy.dtype))

    def append_row(rows: str, row_obs: str, row_action: str) -> str:
        row = builder.apply("Concat", row_obs, builder.cast(row_action, policy.dtype), axis=1)
        return builder.apply("Concat", rows, builder.reshape(row, 1, row_size), axis=1)

    previous_row = builder.reshape(builder.slice(history, 1, lag_count - 1, lag_count), row_size)
    previous_obs = builder.slice(previous_row, 1, 0, obs_size)
    stored_action = builder.cast(builder.slice(previous_row, 1, obs_size, row_size), np.float32)
    previous_action = builder.replace_non_finite(applied_action, stored_action)
    # Appending and then slicing avoids an empty tensor when there is one lag.
    with_corrected_row = append_row(history, previous_obs, previous_action)
    kept_indices = builder.add_constant([*range(lag_count - 1), lag_count], np.int64)
    history = builder.apply("Gather", with_corrected_row, kept_indices, axis=1)

    action = add_network(builder, policy, add_history_encoder(builder, scaling, encoder, scaled_obs, history))
    if scaling.max_action_change is not None:
        lowest = builder.apply("Sub", previous_action, scaling.max_action_change)
        highest = builder.apply("Add", previous_action, scaling.max_action_change)
        action = builder.clip(action, lowest, highest)
    is_sample_missing = builder.reduce_any(builder.is_non_finite(obs), keepdims=True)
    action = builder.apply("Where", is_sample_missing, previous_action, action)

    next_history = builder.slice(append_row(history, obs, action), 1, 1, lag_count + 1)
    builder.add_output("actions", action, np.float32, action_size)
    builder.add_output("next_history", next_history, policy.dtype, lag_count, row_size)


def create_onnx_model(policy: Policy) -> onnx.ModelProto:
    builder = GraphBuilder()
    scaling = policy.scaling
    obs = builder.add_input("observations", policy.dtype, len(scaling.obs_mean))
    scaled_obs = add_obs_scaling(builder, scaling, obs)
    if scaling.history_encoder is None:
        builder.add_output("actions", add_network(builder, policy, scaled_obs), np.float32, len(scaling.action_low))
    else:
        add_controller(builder, policy, scaling.history_encoder, obs, scaled_obs)
    if policy.support is not None:
        builder.add_output("outside", add_outside_flag(builder, policy.support, scaled_obs), bool)
    model = helper.make_model(builder.graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)
    helper.set_model_props(model, policy.get_column_metadata())
    return model
