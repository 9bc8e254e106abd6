<?xml version="1.0" encoding="UTF-8"?>
<package version="2.0" xmlns="http://pear.php.net/dtd/package-2.0">
 <name>rpool</name>
 <channel>pecl.php.net</channel>
 <summary>PostgreSQL connection pool for PHP</summary>
 <description>A PDO driver whose connections are pooled and reset between borrowers. It builds with Rust 1.100 or newer.</description>
 <lead>
  <name>The rpool contributors</name>
  <user>rpool</user>
  <email/>
  <active>yes</active>
 </lead>
 <date>@DATE@</date>
 <version>
  <release>@VERSION@</release>
  <api>@VERSION@</api>
 </version>
 <stability>
  <release>beta</release>
  <api>beta</api>
 </stability>
 <license>MIT OR Apache-2.0</license>
 <notes>CHANGELOG.md in the repository has the upgrade steps.</notes>
 <contents>
  <dir name="/">
   @FILES@
  </dir>
 </contents>
 <dependencies>
  <required>
   <php>
    <min>8.2.0</min>
    <max>8.5.99</max>
   </php>
   <pearinstaller>
    <min>1.10.0</min>
   </pearinstaller>
   <extension>
    <name>pdo</name>
   </extension>
   <os>
    <name>linux</name>
   </os>
  </required>
 </dependencies>
 <providesextension>rpool</providesextension>
 <extsrcrelease/>
</package>
