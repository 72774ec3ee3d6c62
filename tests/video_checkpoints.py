"""Small diffusers video pipelines with random weights."""

import diffusers
import torch
import transformers

TEXT_CONFIG = {"vocab_size": 259, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 2, "num_heads": 2}
WAN_CONFIG = {
    "num_attention_heads": 1,
    "attention_head_dim": 12,
    "out_channels": 4,
    "text_dim": 8,
    "freq_dim": 8,
    "ffn_dim": 8,
    "num_layers": 2,
    "rope_max_seq_len": 32,
}


def make_wan_components():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLWan(
        base_dim=4,
        z_dim=4,
        dim_mult=[1, 1, 1],
        num_res_blocks=0,
        temperal_downsample=[True, True],
        scale_factor_spatial=4,
        latents_mean=[0.1, -0.2, 0.3, 0.0],
        latents_std=[0.5, 0.7, 0.4, 0.6],
    )
    return {
        "tokenizer": transformers.ByT5Tokenizer(extra_ids=0),
        "text_encoder": transformers.UMT5EncoderModel(transformers.UMT5Config(**TEXT_CONFIG)).eval(),
        "vae": vae,
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
    }


def make_vace_pipeline():
    components = make_wan_components()
    transformer = diffusers.WanVACETransformer3DModel(**WAN_CONFIG, in_channels=4, vace_layers=[0], vace_in_channels=24)
    return diffusers.WanVACEPipeline(**components, transformer=transformer)


def make_first_last_frame_pipeline():
    components = make_wan_components()
    vision_config = transformers.CLIPVisionConfig(
        hidden_size=4, intermediate_size=4, num_hidden_layers=2, num_attention_heads=1, image_size=8, patch_size=4
    )
    transformer = diffusers.WanTransformer3DModel(
        **WAN_CONFIG, in_channels=12, image_dim=4, added_kv_proj_dim=12, pos_embed_seq_len=10
    )
    return diffusers.WanImageToVideoPipeline(
        **components,
        transformer=transformer,
        image_encoder=transformers.CLIPVisionModel(vision_config).eval(),
        image_processor=transformers.CLIPImageProcessor(crop_size=8, size=8),
    )


def make_ltx_pipeline():
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKLLTXVideo(
        latent_channels=4,
        block_out_channels=(4, 4, 4, 4),
        decoder_block_out_channels=(4, 4, 4, 4),
        layers_per_block=(1, 1, 1, 1, 1),
        decoder_layers_per_block=(1, 1, 1, 1, 1),
    )
    transformer = diffusers.LTXVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_attention_heads=1,
        attention_head_dim=12,
        cross_attention_dim=12,
        num_layers=1,
        caption_channels=8,
    )
    text_encoder = transformers.T5EncoderModel(transformers.T5Config(**TEXT_CONFIG)).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.LTXConditionPipeline(
        scheduler, vae, text_encoder, transformers.ByT5Tokenizer(extra_ids=0), transformer
    )
