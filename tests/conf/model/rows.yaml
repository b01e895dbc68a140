_target_: users.Net
