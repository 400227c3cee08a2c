"""What llama.cpp's converter accepts. A test holds these tables against the converter itself."""

CONVERTER_COMMIT = "f5e6915c2"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The converter recognises a pre-tokenizer by the SHA-256 of the ids that it gives for this text (`chktxt`).
HASHED_TEXT = (
    "\n \n\n \n\n\n \t \t\t \t\n  \n   \n    \n     \n"
    "🚀 (normal) 😶\u200d🌫\ufe0f (multiple emojis c"
    "oncatenated) ✅ 🦙🦙 3 33 333 3333 33"
    "333 333333 3333333 33333333 3.3 3."
    ".3 3...3 កាន់តែពិសេសអាច😁 ?我想在apple"
    "工作1314151天～ ------======= нещо на "
    "Български ''''''```````\"\"\"\"......!"
    "!!!!!?????? I've been 'told he's t"
    "here, 'RE you sure? 'M not sure I'"
    "ll make it, 'D you like some tea? "
    "We'Ve a'lL"
)
HASH_LENGTH = 12
KNOWN_HASHES = _words(
    """
    049ecf762987 0876d13b5074 0a766d034107 0e9433cbbb16 0ef9807a4087 0fe1cf6eda06 1431a23e583c 1444df51289c
    16389f0a1f51 169bf0296a13 171aeeedd6fb 1994ffd01900 1f9825a388f7 2085e1638f6c 27949a2493fc 32d85c31273f
    347715f54460 35d91631860c 36f3066e97b7 3c30d3ad1d6b 3ce83efda565 3eda48b4c4dc 48f8e02c0359 49fc0303c9e0
    4a2e2abae11c 4b05e02dad1c 4e2b24cc4770 52df12b4c8d4 53e325976a6e 5635e1c8d621 60476e124377 60824e3c0d94
    6221ad2852e8 62f6fb0a6fd5 63b97e425335 653660222fb7 66b8d4e19ab1 6c81ce329e08 6e040dfe72e4 6e4d72c6e526
    789696f5946c 7967bfa498ad 7b3e7548e430 7dec86086fcc 7e57df22b1fe 7fc505bd3104 81212dc7cdb7 81d72c7348a9
    846deafc5b0f 855059429035 862f827721df 877081d19cf6 8aeee3860c56 8b5a93ed7040 8e6229583275 96a5f08be625
    972da7b59cec 9b1be57e70d2 9c2227e4dd92 9ca2dd618e8a 9d032fcbd550 9d70134b369a 9dcf830ee999 9e454714343b
    a023e9fdc5a1 a0b64b4385f1 a1336059768a a1e163ecab2e a6b57017d60e a8594e3edff7 a9af07a84191 ad851be1dba6
    b0a6b1c0bd59 b3d1dd861f1d b3f499bb4255 b4b8ca1f9769 b53802fb28e2 b6dc8df998e1 b6e8e1518dc4 bba3b3366b64
    bc01ce58980e bc5108ee1eb6 c136ed14d01c c7699093ba42 c7ea5862a53e ccc2ef013c10 cdf5f3532578 d30d75d9059f
    d353350c764d d4540891389e d4c8f286ea6b d5420e601e97 d5f1dd6f980f d772b220ace2 df1bc34a6366 e4d54df1ebc1
    e636dc30a262 e6ddf9c66867 f24107214567 f4f37b6c8eb9 f5c965e4198d f6791d196f87 f728162c1315 fcace8b9cac3
    """
)

# The names in `architectures` for which it hashes a byte-level or WordPiece tokenizer.
ARCHITECTURES_WITH_HASH = _words(
    """
    AfmoeForCausalLM ApertusForCausalLM ArceeForCausalLM AudioFlamingo3ForConditionalGeneration
    BailingMoeForCausalLM BailingMoeV2ForCausalLM BailingMoeV3ForCausalLM BailingMoeV3VLForConditionalGeneration
    BambaForCausalLM BeamForCausalLM BertForMaskedLM BertForSequenceClassification BertModel BloomForCausalLM
    BloomModel CamembertModel ChameleonForCausalLM ChameleonForConditionalGeneration ChatGLMForConditionalGeneration
    ChatGLMModel ChatterboxModel ClefModel CloverMoeModelLM CodeShellForCausalLM CogVLMForCausalLM
    Cohere2ForCausalLM Cohere2MoeForCausalLM CohereForCausalLM D1Model D1OmniModel DFlash2DraftModel
    DFlashDraftModel DSparkDraftModel DSparkMiniMaxDraftModel DSparkSpeculator DbrxForCausalLM DeciLMForCausalLM
    DeepseekForCausalLM DeepseekOCRForCausalLM DeepseekV2ForCausalLM DeepseekV32ForCausalLM DeepseekV3ForCausalLM
    DeepseekV41ForCausalLM DeepseekV4DSparkModel DeepseekV4ForCausalLM DistilBertForMaskedLM
    DistilBertForSequenceClassification DistilBertModel DomynEdgeForCausalLM Dots1ForCausalLM Dots3NoteForCausalLM
    Dots3NoteForConditionalGeneration Dots3NoteTextForCausalLM DotsOCRForCausalLM DreamModel Eagle3DraftModel
    Eagle3LlamaForCausalLM Eagle3Speculator EuroBertModel Exaone4ForCausalLM Exaone4_5_ForConditionalGeneration
    ExaoneForCausalLM ExaoneMoEForCausalLM ExaoneMoeForCausalLM FalconForCausalLM FalconH1ForCausalLM
    FalconMambaForCausalLM FishOmniModel FlintForCausalLM GPT2LMHeadModel GPTBigCodeForCausalLM GPTNeoXForCausalLM
    GPTRefactForCausalLM Gemma3ForCausalLM Gemma3ForConditionalGeneration Gemma3TextModel Gemma3nForCausalLM
    Gemma3nForConditionalGeneration Gemma4DSparkModel Glm4ForCausalLM Glm4MoeForCausalLM Glm4MoeLiteForCausalLM
    Glm4vForConditionalGeneration Glm4vMoeForConditionalGeneration Glm5NextForConditionalGeneration GlmForCausalLM
    GlmMoeDsaForCausalLM GlmOcrForConditionalGeneration GptOssForCausalLM Granite4VisionForConditionalGeneration
    GraniteForCausalLM GraniteMoeForCausalLM GraniteMoeHybridForCausalLM GraniteMoeSWAForCausalLM
    GraniteMoeSharedForCausalLM GraniteSWAForCausalLM GraniteSwitchForCausalLM Grok1ForCausalLM GrokForCausalLM
    GroveMoeForCausalLM H2OLightningModel HYV3ForCausalLM HYV4ForCausalLM HiggsAudio3Model HrmTextForCausalLM
    HunYuanDenseV1ForCausalLM HunYuanMoEV1ForCausalLM HunYuanVLForConditionalGeneration IQuestCoderForCausalLM
    Inkling2ForCausalLM Inkling2ForConditionalGeneration Inkling2LoopForCausalLM
    Inkling2LoopForConditionalGeneration JAISLMHeadModel Jais2ForCausalLM JanusForConditionalGeneration
    JinaBertForMaskedLM JinaBertModel JinaEmbeddingsV5Model K2HorizonForCausalLM KORMoForCausalLM KevModel
    KimiK25ForConditionalGeneration KimiLinearForCausalLM KimiLinearModel KimiVLForConditionalGeneration
    Kolibri1ForCausalLM LFM2ForCausalLM LLaDAMoEModel LLaDAMoEModelLM LLaDAModelLM LLaMAForCausalLM
    LagunaForCausalLM LevModel Lfm2BidirectionalForMaskedLM Lfm2BidirectionalModel Lfm2DSparkDraftModel
    Lfm2ForCausalLM Lfm2Model Lfm2MoeForCausalLM Lfm3D1Model Lfm3ForCausalLM Lfm3OmniForConditionalGeneration
    Lfm3VlForConditionalGeneration LimiteForCausalLM LingDSparkModel Llama4ForCausalLM
    Llama4ForConditionalGeneration LlamaBidirectionalModel LlamaForCausalLM LlamaForCausalLMEagle3 LlamaModel
    LlavaForConditionalGeneration LlavaOnevision2ForConditionalGeneration LlavaStableLMEpochForCausalLM
    MPTForCausalLM MaincoderForCausalLM Mamba2ForCausalLM MambaForCausalLM MambaLMHeadModel MapleForCausalLM
    MellumForCausalLM Metis16ForCausalLM MiMoV2FlashForCausalLM MiMoV2ForCausalLM
    MiniCPMOCRForSequenceClassification MiniCPMOcrForConditionalGeneration MiniCPMV4_6ForConditionalGeneration
    MiniCPMV4_7ForConditionalGeneration MiniMaxM1ForCausalLM MiniMaxM2ForCausalLM MiniMaxM3SparseForCausalLM
    MiniMaxM3SparseForConditionalGeneration MiniMaxMusic3ForConditionalGeneration MiniMaxText01ForCausalLM
    MistralForCausalLM MixtralForCausalLM ModernBertDecisionModel ModernBertForMaskedLM
    ModernBertForSequenceClassification ModernBertModel MuseGlimmerAssistantModel
    MuseGlimmerForConditionalGeneration MuseSparkForConditionalGeneration NEOChatModel NanbeigeForCausalLM
    Nemotron3_5TranscribeForConditionalGeneration NemotronForCausalLM NemotronHForCausalLM
    NemotronHPuzzleForCausalLM NeoBERT NeoBERTForSequenceClassification NeoBERTLMHead NimbleModel NomicBertModel
    OLMoForCausalLM Olmo2ForCausalLM Olmo3ForCausalLM OlmoForCausalLM OlmoeForCausalLM OpenJevModel PLMForCausalLM
    Phi3ForCausalLM Phi4ForCausalLMV PhiForCausalLM PhiMoEForCausalLM PplxDeciderModel QWenLMHeadModel
    Qwen2AudioForConditionalGeneration Qwen2ForCausalLM Qwen2Model Qwen2MoeForCausalLM
    Qwen2VLForConditionalGeneration Qwen2VLModel Qwen2_5OmniModel Qwen2_5_VLForConditionalGeneration
    Qwen3ASRForConditionalGeneration Qwen3DSparkModel Qwen3ForCausalLM Qwen3Model Qwen3MoeForCausalLM
    Qwen3NextForCausalLM Qwen3OmniMoeForConditionalGeneration Qwen3TTSForConditionalGeneration
    Qwen3VLForConditionalGeneration Qwen3VLMoeForConditionalGeneration Qwen3_5ForCausalLM
    Qwen3_5ForConditionalGeneration Qwen3_5MoeForCausalLM Qwen3_5MoeForConditionalGeneration Qwen3_5TextModel
    Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration RND1 RWForCausalLM RWKV6Qwen2ForCausalLM
    RicursiveForCausalLM RobertaForSequenceClassification RobertaModel RuGPT3XLForCausalLM RwkvHybridForCausalLM
    Sarashina2VisionForCausalLM SarvamMoEForCausalLM SeedOssForCausalLM SmallThinkerForCausalLM SmolLM3ForCausalLM
    SolarOpenForCausalLM Spark2_5ForCausalLM StableLMEpochForCausalLM StableLmForCausalLM Starcoder2ForCausalLM
    Step3p5ForCausalLM Step3p7ForConditionalGeneration StepVLForConditionalGeneration TalkieForCausalLM
    UltravoxModel UnlimitedOCRForCausalLM VLlama3ForCausalLM VibeVoiceAsrForConditionalGeneration VllmD3Model
    VllmDecision2Model VoxtralForConditionalGeneration VoxtralRealtimeForConditionalGeneration YoutuForCausalLM
    YoutuVLForConditionalGeneration fish_qwen3_omni modeling_grove_moe.GroveMoeForCausalLM
    modeling_sarvam_moe.SarvamMoEForCausalLM
    """
)
ARCHITECTURES_WITHOUT_HASH = _words(
    """
    ArcticForCausalLM BaiChuanForCausalLM BaichuanForCausalLM BitNetForCausalLM BitnetForCausalLM
    EmbeddingGemma2Model Ernie4_5ForCausalLM Ernie4_5_ForCausalLM Ernie4_5_MoeForCausalLM Gemma2ForCausalLM
    Gemma4AssistantForCausalLM Gemma4ForCausalLM Gemma4ForConditionalGeneration Gemma4UnifiedAssistantForCausalLM
    Gemma4UnifiedForConditionalGeneration GemmaForCausalLM GraniteSpeechForConditionalGeneration
    GraniteSpeechPlusForConditionalGeneration InternLM2ForCausalLM InternLM3ForCausalLM JambaForCausalLM
    KimiK31ForConditionalGeneration KimiK3ForConditionalGeneration KokoroModel Lfm25AudioTokenizer
    LiLiCorrDraftModel MT5ForConditionalGeneration MiniCPM3ForCausalLM MiniCPMForCausalLM Ministral3ForCausalLM
    Ministral3Model Mistral3ForConditionalGeneration Mistral3Model MistralLarge4ForConditionalGeneration MoshiModel
    OpenELMForCausalLM OrionForCausalLM PLaMo2ForCausalLM PLaMo3ForCausalLM PaddleOCRVLForConditionalGeneration
    PanguEmbeddedForCausalLM Plamo2ForCausalLM Plamo3ForCausalLM PlamoForCausalLM PocketTTSModel RWKV7ForCausalLM
    Rwkv6ForCausalLM Rwkv7ForCausalLM SopranoTextModel T5EncoderModel T5ForConditionalGeneration T5WithLMHeadModel
    TinyVocaModel UMT5ForConditionalGeneration UMT5Model VoxCPM2Model WavTokenizerDec
    XLMRobertaForSequenceClassification XLMRobertaModel Xing4_0ForCausalLM XverseForCausalLM YuE2ForCausalLM
    ZayaForCausalLM Zonos3Model
    """
)
# For any other, the name in `text_config` counts, if there is one.
ARCHITECTURES_THAT_IGNORE_TEXT_CONFIG = _words(
    """
    Exaone4_5_ForConditionalGeneration HiggsAudio3Model KimiK31ForConditionalGeneration
    KimiK3ForConditionalGeneration NEOChatModel Nemotron3_5TranscribeForConditionalGeneration
    Sarashina2VisionForCausalLM Step3p7ForConditionalGeneration StepVLForConditionalGeneration
    """
)
