"""Run as a program: what llama.cpp's libmtmd makes of an image, of which its own programs print only a little.

Arguments: the folder of the libraries, the model, its mmproj, the image as .npy, and the .npz to write.
"""

import ctypes as c
import sys

import numpy as np


class Defaults(c.Structure):
    """Room for parameters that are only passed on."""

    _fields_ = [("opaque", c.c_uint64 * 32)]


class ContextParams(c.Structure):
    _fields_ = [
        *(("use_gpu", c.c_bool), ("print_timings", c.c_bool), ("n_threads", c.c_int)),
        *(("image_marker", c.c_char_p), ("media_marker", c.c_char_p), ("flash_attn_type", c.c_int)),
        *(("warmup", c.c_bool), ("image_min_tokens", c.c_int), ("image_max_tokens", c.c_int)),
        *(("cb_eval", c.c_void_p), ("cb_eval_user_data", c.c_void_p)),
    ]


class Text(c.Structure):
    _fields_ = [("text", c.c_char_p), ("add_special", c.c_bool), ("parse_special", c.c_bool)]


class Handle(c.c_void_p):
    """ctypes would turn a plain pointer into an integer, and pass that on in 32 bits."""


def seen(folder, model_file, mmproj_file, image):
    """The image's embeddings, the tokens before and after it, and the last logits."""
    library = c.CDLL(f"{folder}/libmtmd.so")

    def call(name, *arguments, gives=c.c_int):
        function = getattr(library, name)
        function.restype = gives
        result = function(*arguments)
        assert result or gives is not Handle, f"{name} failed"
        return result

    call("llama_backend_init")
    defaults = call("llama_model_default_params", gives=Defaults)
    model = call("llama_model_load_from_file", model_file.encode(), defaults, gives=Handle)
    params = call("mtmd_context_params_default", gives=ContextParams)
    params.use_gpu, params.warmup, params.n_threads, params.flash_attn_type = False, False, 1, 0
    context = call("mtmd_init_from_file", mmproj_file.encode(), model, params, gives=Handle)
    bitmap = call("mtmd_bitmap_init", image.shape[1], image.shape[0], image.tobytes(), gives=Handle)
    chunks, text = (
        call("mtmd_input_chunks_init", gives=Handle),
        Text(b"bal " + params.media_marker + b" den kir", False, True),
    )
    assert call("mtmd_tokenize", context, chunks, c.byref(text), c.byref(bitmap), c.c_size_t(1)) == 0
    before, picture, after = (call("mtmd_input_chunks_get", chunks, c.c_size_t(at), gives=Handle) for at in range(3))

    def floats(name, *arguments, shape):
        return np.ctypeslib.as_array(call(name, *arguments, gives=c.POINTER(c.c_float)), shape).copy()

    def tokens(chunk):
        count = c.c_size_t()
        return call("mtmd_input_chunk_get_tokens_text", chunk, c.byref(count), gives=c.POINTER(c.c_int))[: count.value]

    state = call("llama_init_from_model", model, call("llama_context_default_params", gives=Defaults), gives=Handle)
    call("llama_set_n_threads", state, 1, 1)
    assert call("mtmd_helper_eval_chunks", context, state, chunks, 0, 0, 512, True, c.byref(c.c_int())) == 0
    shape = call("mtmd_input_chunk_get_n_tokens", picture), call("llama_model_n_embd_inp", model)
    vocabulary = call("llama_vocab_n_tokens", call("llama_model_get_vocab", model, gives=Handle))
    return {
        "embeddings": floats("mtmd_get_output_embd", context, shape=shape),
        "logits": floats("llama_get_logits_ith", state, -1, shape=(vocabulary,)),
        "before": tokens(before),
        "after": tokens(after),
    }


if __name__ == "__main__":
    np.savez(sys.argv[5], **seen(*sys.argv[1:4], np.load(sys.argv[4])))
