<?xml version="1.0"?>
<ruleset name="rpool">
    <rule ref="PSR12"/>
    <arg name="extensions" value="php"/>
    <file>.</file>
    <exclude-pattern type="relative">^(build|dist|target)/*</exclude-pattern>
</ruleset>
