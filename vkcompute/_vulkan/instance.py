"""The Vulkan instance, with the validation layer on request."""

import logging
import os
from typing import Any

from .._base.errors import Error, NoDeviceError
from .api import VERSION_1_1, VERSION_1_3, Api, Handle

_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_VALIDATION_EXTENSIONS = ["VK_EXT_debug_utils", "VK_EXT_validation_features"]
_PORTABILITY = "VK_KHR_portability_enumeration"
# Said of a look-up that is not ours, made inside vkCreateDevice on some NVIDIA and AMD systems.
_NOT_OURS = "which is an instance level function"
_validation_log = logging.getLogger("vkcompute.validation")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


class Instance:
    def __init__(self, vk: Api) -> None:
        self.vk = vk
        self._messenger: Handle | None = None
        self.validating, self.bare = _is_set("VKCOMPUTE_VALIDATE"), _is_set("VKCOMPUTE_BARE")
        self.version = VERSION_1_1 if self.bare else VERSION_1_3
        self.layer_version: int | None = None
        if self.validating:
            self.layer_version = self._validation_layer_version()
            self.version = min(self.version, self.layer_version)
            self._messenger_info = self._describe_messenger()
        try:
            self.handle = self._create()
        except Error as error:
            raise NoDeviceError(f"the Vulkan loader has no working driver ({error})") from error
        if self.validating:
            messenger = vk.ffi.new("VkDebugUtilsMessengerEXT *")
            create = self.procedure("vkCreateDebugUtilsMessengerEXT")
            result = create(self.handle, self._messenger_info, vk.NULL, messenger)
            vk.check(result, "vkCreateDebugUtilsMessengerEXT")
            self._messenger = messenger[0]

    def _create(self) -> Handle:
        vk = self.vk
        if not hasattr(vk, "vkEnumerateInstanceVersion"):
            raise Error("the loader is older than Vulkan 1.1")
        self.version = min(self.version, vk.get("vkEnumerateInstanceVersion"))
        offered = vk.enumerate("vkEnumerateInstanceExtensionProperties", vk.NULL)
        # Without this extension and its flag, the loader hides MoltenVK.
        portable = any(vk.text(item.extensionName) == _PORTABILITY for item in offered)
        extensions = [_PORTABILITY] if portable else []
        layers = []
        if self.validating:
            extensions += _VALIDATION_EXTENSIONS
            layers.append(_VALIDATION_LAYER)
        hazards = vk.struct(
            "VkValidationFeaturesEXT",
            enabledValidationFeatureCount=1,
            pEnabledValidationFeatures=[
                vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
            ],
        )
        info = vk.struct(
            "VkInstanceCreateInfo",
            pNext=hazards if self.validating else vk.NULL,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR if portable else 0,
            pApplicationInfo=vk.struct(
                "VkApplicationInfo", pEngineName="vkcompute", apiVersion=self.version
            ),
            enabledLayerCount=len(layers),
            ppEnabledLayerNames=layers,
            enabledExtensionCount=len(extensions),
            ppEnabledExtensionNames=extensions,
        )
        return vk.get("vkCreateInstance", info, vk.NULL)

    def _validation_layer_version(self) -> int:
        layers = self.vk.enumerate("vkEnumerateInstanceLayerProperties")
        for layer in layers:
            if self.vk.text(layer.layerName) == _VALIDATION_LAYER:
                return int(layer.specVersion)
        raise Error(
            f"VKCOMPUTE_VALIDATE is set, but {_VALIDATION_LAYER} is not installed. It comes "
            "with the vulkan-validationlayers package and with the Vulkan SDK."
        )

    def _describe_messenger(self) -> Any:
        vk = self.vk

        def report(severity: int, kinds: int, message: Any, user_data: Any) -> int:
            text = vk.text(message.pMessage)
            _validation_log.log(logging.DEBUG if _NOT_OURS in text else logging.ERROR, "%s", text)
            return 0

        return vk.struct(
            "VkDebugUtilsMessengerCreateInfoEXT",
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
            | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
            pfnUserCallback=vk.ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report),
        )

    def procedure(self, name: str) -> Any:
        address = self.vk.vkGetInstanceProcAddr(self.handle, name.encode())
        return self.vk.ffi.cast(f"PFN_{name}", address)

    def destroy(self) -> None:
        if self._messenger is not None:
            destroy = self.procedure("vkDestroyDebugUtilsMessengerEXT")
            destroy(self.handle, self._messenger, self.vk.NULL)
        self.vk.vkDestroyInstance(self.handle, self.vk.NULL)
