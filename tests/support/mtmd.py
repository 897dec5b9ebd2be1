"""Run as a program: an image's embeddings from llama.cpp's libmtmd, whose own programs print only a few of them.

Arguments: the folder of the libraries, the model, its mmproj, the image as .npy, and the .npy to write.
"""

import ctypes as c
import sys

import numpy as np


class ModelParams(c.Structure):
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


def embeddings(folder, model_file, mmproj_file, image):
    library = c.CDLL(f"{folder}/libmtmd.so")

    def call(name, *arguments, gives=c.c_int):
        function = getattr(library, name)
        function.restype = gives
        result = function(*arguments)
        assert result or gives is not Handle, f"{name} failed"
        return result

    call("llama_backend_init")
    defaults = call("llama_model_default_params", gives=ModelParams)
    model = call("llama_model_load_from_file", model_file.encode(), defaults, gives=Handle)
    params = call("mtmd_context_params_default", gives=ContextParams)
    params.use_gpu, params.warmup, params.n_threads, params.flash_attn_type = False, False, 1, 0
    context = call("mtmd_init_from_file", mmproj_file.encode(), model, params, gives=Handle)
    bitmap = call("mtmd_bitmap_init", image.shape[1], image.shape[0], image.tobytes(), gives=Handle)
    chunks, text = call("mtmd_input_chunks_init", gives=Handle), Text(params.media_marker, False, True)
    assert call("mtmd_tokenize", context, chunks, c.byref(text), c.byref(bitmap), c.c_size_t(1)) == 0
    count = call("mtmd_input_chunks_size", chunks)
    listed = [call("mtmd_input_chunks_get", chunks, c.c_size_t(index), gives=Handle) for index in range(count)]
    (chunk,) = [one for one in listed if call("mtmd_input_chunk_get_type", one)]
    assert call("mtmd_encode_chunk", context, chunk) == 0
    shape = call("mtmd_input_chunk_get_n_tokens", chunk), call("llama_model_n_embd_inp", model)
    return np.ctypeslib.as_array(call("mtmd_get_output_embd", context, gives=c.POINTER(c.c_float)), shape)


if __name__ == "__main__":
    np.save(sys.argv[5], embeddings(*sys.argv[1:4], np.load(sys.argv[4])))
