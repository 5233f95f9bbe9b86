fp8scope_folder(features)
